"""Helpers and the `Documents` type, which every other folder may use."""
