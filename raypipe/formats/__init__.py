"""Formats: how one file becomes numbered records. Whatever depends on how a file is encoded belongs here.

A format is a subclass of `reader.Reader` in a file of its own, and one entry of `registry.READERS`. The folders
`tables` and `tokens` hold what the formats of each family share.
"""
