"""A file of a source as numbered samples."""

from raypipe.formats.records import Shard

__all__ = ["Shard"]
