"""Helpers and the types `Documents` and `Report`. Every other folder may use them, and they know none of those."""
