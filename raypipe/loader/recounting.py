"""The order of a source that has gained or lost a transform.

A transform is given every column, so with one the same files have other sizes, and would make other windows. The
source keeps the windows that it began with, so its files are counted once more in the way of that time.
"""

import json
from urllib.parse import quote, unquote

from raypipe.config import SourceConfig
from raypipe.config.source import NAMED_ROLES
from raypipe.errors import ConfigError, DataError, StateError, StorageError
from raypipe.formats.records import ReadSettings
from raypipe.loader.state_format import StoredSource
from raypipe.sources.catalog import Catalog
from raypipe.sources.cataloguing import count_otherwise
from raypipe.storage.pinned import is_lost


def store_columns(config: SourceConfig) -> list[str]:
    named = config.model_dump(mode="json", include=set(NAMED_ROLES), exclude_defaults=True)
    return [quote(f"{role}:{json.dumps(name)}", safe=':"') for role, name in named.items()]


def recount(
    old: StoredSource, source: StoredSource, catalog: Catalog, settings: ReadSettings, knows_columns: bool
) -> tuple[StoredSource, Catalog]:
    """Gives the source and its catalog as the state has them, if a transform is what has changed them."""
    counted_as = old.counted_as or ["transformed" if "transform" in old.rules else "plain"]
    if (counted_as == ["plain"]) != bool(settings.source.transform):
        return source, catalog
    if not (old.has_bytes_of(source) and old.samples == source.samples):
        return source, catalog
    columns, cause = old.columns if knows_columns else source.columns, "Name the columns that it named before."
    if lost := [shard.file for shard in catalog.shards if shard.is_blocked and is_lost(shard.file)]:
        cause = f"{lost[0]} is lost, and the manifest no longer has its counts of that time. Restore it."
    try:
        named = {role: json.loads(name) for role, name in (unquote(word).split(":", 1) for word in columns)}
        if (catalog := count_otherwise(catalog, settings, named)).fingerprint == old.data:
            return source.model_copy(update={"data": old.data, "counted_as": counted_as, "columns": columns}), catalog
    except StorageError:
        raise
    except (ConfigError, DataError, ValueError) as error:
        cause = str(error)
    raise StateError(
        f"Source {source.name!r} has {'gained' if settings.source.transform else 'lost'} a transform, and its files "
        f"cannot be counted as they were before, which its order needs. {cause}"
    )
