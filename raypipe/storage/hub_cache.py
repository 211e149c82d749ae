"""What `hf download`, `snapshot_download` and `datasets` have left of a repository in the hub's own cache."""

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from raypipe.config.hub import Repository

Entry = tuple[str, int | None, str]
"""A path within a repository, with its size and the hash of its contents. A folder has no size."""

_SHARD = re.compile(r"(.*?)\d+-of-(\d+)")


class HubCache:
    def __init__(self, repository: Repository) -> None:
        from huggingface_hub import constants

        self._repository = repository
        self._folder = Path(constants.HF_HUB_CACHE, f"{repository.type}s--{repository.id.replace('/', '--')}")

    def find_commit(self, revision: str) -> tuple[float, str] | None:
        """Gives the time of a revision's last download, and the commit that it had then."""
        with suppress(OSError):
            ref = self._folder / "refs" / revision
            return ref.stat().st_mtime, ref.read_text().strip()
        return None

    def find_file(self, commit: str, path: str, tag: str, size: int) -> str | None:
        """The cache names contents by their hash, so a file that was downloaded at another commit serves too."""
        for copy in f"{self._folder}/blobs/{tag}", f"{self._folder}/snapshots/{commit}/{path}":
            with suppress(OSError):
                if os.path.isfile(copy) and os.path.getsize(copy) == size:
                    return copy
        return None

    def list_tree(self, commit: str) -> list[Entry] | None:
        """Gives all the files of a commit, downloaded or not. Only newer versions of `huggingface_hub` note those."""
        import huggingface_hub

        try:
            files = huggingface_hub.get_cached_repo_tree(
                self._repository.id, repo_type=self._repository.type, revision=commit
            )
        except Exception:  # Older versions lack the function, and the class of its error too.
            return None
        return [(file.path, file.size, self._tag(commit, file.path) or file.blob_id) for file in files]

    def list_snapshot(self, commit: str) -> list[Entry] | None:
        """Gives the files of a commit that were downloaded."""
        snapshot = self._folder / "snapshots" / commit
        sizes = {str(file.relative_to(snapshot)): file.stat().st_size for file in snapshot.rglob("*") if file.is_file()}
        series = Counter(found.groups() for path in sizes if (found := _SHARD.match(path)))
        for (prefix, total), count in series.items():
            if count < int(total):
                raise OSError(
                    f"the hub's cache has only {count} of the {int(total)} files {prefix}*. Download the rest while "
                    f"online, or name the folder {snapshot} to read those that are there."
                )
        return [(path, size, self._tag(commit, path) or commit) for path, size in sizes.items()] or None

    def _tag(self, commit: str, path: str) -> str | None:
        """A snapshot's file is a link to its contents, except on file systems that have no links."""
        file = self._folder / "snapshots" / commit / path
        return file.readlink().name if file.is_symlink() else None
