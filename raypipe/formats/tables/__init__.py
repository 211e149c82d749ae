"""Formats whose records have named columns, and text files. Each opens a file as a `Shard`."""
