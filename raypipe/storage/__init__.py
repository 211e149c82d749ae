"""Storage: bytes and listings on any file system, with retries and the disk cache. Nothing here knows a format."""
