"""One module for each loader. Its functions give one shuffled pass as `shape.Batches`."""
