"""Parquet: its reader, and the code that checks and decodes its footer and its pages."""
