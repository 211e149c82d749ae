"""Read: files of any supported format as numbered samples."""
