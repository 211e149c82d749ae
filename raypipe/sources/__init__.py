"""Sources: which files a source reads, what is known of them, and what they hold.

`discovery` finds the files, and `cataloguing` opens them as a `Catalog` of shards, which a manifest saves. A `Source`
is a catalog together with what its first records showed. How a file is encoded belongs in `formats`.
"""
