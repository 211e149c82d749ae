"""Formats whose ids lie end to end. Each opens a file as a `Shard`."""
