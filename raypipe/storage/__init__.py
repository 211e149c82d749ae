"""Bytes and listings, on any file system."""
