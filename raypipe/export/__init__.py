"""A pipeline's data for others to use: as a Ray dataset of rows, or as prepared shards."""
