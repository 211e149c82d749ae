"""One module for each file format. Each opens a file as a `Shard`."""
