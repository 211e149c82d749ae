"""Formats: one file as numbered samples. What depends on how a file is encoded belongs here."""
