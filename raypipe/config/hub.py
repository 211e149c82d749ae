"""How paths name the repositories of the Hugging Face hub, and what the environment says about reaching it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

SCHEME = "hf://"
_REPOSITORY = re.compile(
    r"(?!buckets/)(?:(?P<type>dataset|space|model)s/)?(?P<id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[^/]+|refs/pr/\d+|[^/]+))?"
)
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_NAME = re.compile(r"\.(jsonl?|parquet|arrow|[ct]sv|txt|bin|npy|gz|zst|bz2|xz)$", re.IGNORECASE)


class Repository(NamedTuple):
    root: str
    """The start of a path that names it, such as `datasets/owner/name@v1`."""
    type: str
    id: str
    revision: str

    @staticmethod
    def of(path: str) -> "Repository | None":
        """Takes a path without its scheme. A bucket is no repository, as it has no commits."""
        if not (found := _REPOSITORY.match(path)):
            return None
        return Repository(found[0], found["type"] or "model", found["id"], unquote(found["revision"] or "main"))


Commits = dict[Repository, str]
"""The commit at which each repository is read, whatever its revision has become since."""
NO_COMMIT = ""
"""This stands for the commit of a revision that does not exist."""


@dataclass(frozen=True)
class HubAccess:
    """What one process knows of the hub. It travels with the work, as other nodes may not be logged in."""

    endpoint: str
    token: str | None = field(repr=False)
    is_offline: bool
    are_datasets_offline: bool

    @staticmethod
    def find() -> "HubAccess":
        from huggingface_hub import constants, get_token

        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        are_datasets_offline = os.environ.get("HF_DATASETS_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES
        return HubAccess(constants.ENDPOINT, token, constants.HF_HUB_OFFLINE, are_datasets_offline)


def as_hub_url(path: str, base: Path) -> str | None:
    """Gives the URL of the data set that `owner/name` means, unless there is such a local path or it names a file."""
    if not _NAME.fullmatch(path) or _FILE_NAME.search(path):
        return None
    # Megatron's own tools name a pair of files by their common prefix.
    is_local = any(os.path.lexists(base / name) for name in (path, f"{path}.bin"))
    return None if is_local else f"{SCHEME}datasets/{path}"


def at_revision(url: str, revision: str | None) -> str:
    """Writes a revision into a URL. Any other than that of a repository with no revision is given back as it is."""
    found = _REPOSITORY.match(url, len(SCHEME)) if revision and url.startswith(SCHEME) else None
    if not (revision and found) or found["revision"]:
        return url
    return f"{url[: found.end()]}@{quote(revision, safe='')}{url[found.end() :]}"
