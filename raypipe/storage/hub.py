"""A repository on the Hugging Face hub, as it is at one commit. Paths leave the commit out, and so do file names."""

import posixpath
import re
import threading
from typing import Any
from urllib.parse import unquote

from pyarrow import fs

from raypipe.storage.handlers import FsspecHandler, TaggedInfo

_REPOSITORY = re.compile(
    r"(?!buckets/)(?:(?P<type>dataset|space|model)s/)?(?P<id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[^/]+|refs/pr/\d+|[^/]+))?"
)


def pin(filesystem: fs.FileSystem, path: str, commit: str | None) -> fs.FileSystem:
    """The file system of a path's repository at a commit, by default the one that the path's revision has now."""
    from huggingface_hub import HfApi, constants

    if not (found := _REPOSITORY.match(path)):
        return filesystem  # A bucket has no commits.
    hub, revision = filesystem.handler.fs, unquote(found["revision"] or "main")
    if not commit:
        try:
            commit = (
                HfApi(hub.endpoint, hub.token)
                .repo_info(
                    found["id"], repo_type=found["type"], revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
                )
                .sha
            )
        except ValueError as error:  # The repository's name is not valid.
            raise OSError(str(error)) from error
    if not commit:
        raise OSError(f"{hub.endpoint} does not tell the commit of {revision}")
    return fs.PyFileSystem(HubHandler(hub, found[0], found["type"], found["id"], commit))


class HubHandler(FsspecHandler):
    """A file is missing only if its folder's listing lacks it. So every error of the hub is a failure."""

    commit: str

    def __init__(self, hub: Any, root: str, repo_type: str | None, repo_id: str, commit: str) -> None:
        super().__init__(hub)
        self._root, self._type, self._id, self.commit = root, repo_type, repo_id, commit
        self._folders: dict[str, dict[str, fs.FileInfo]] = {}
        """The listings that were fetched whole, by the folders' paths."""
        self._listing = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return HubHandler, (self.fs, self._root, self._type, self._id, self.commit)

    def describe(self, path: str) -> fs.FileInfo:
        if path == self._root:
            return fs.FileInfo(path, fs.FileType.Directory)
        folder, missing = posixpath.dirname(path), fs.FileInfo(path, fs.FileType.NotFound)
        with self._listing:
            if folder not in self._folders:
                if not path.startswith(f"{self._root}/") or self.describe(folder).type != fs.FileType.Directory:
                    return missing
                self._fetch_listing(folder, recursive=False)
            return self._folders[folder].get(path, missing)

    def list_folder(self, folder: str, recursive: bool) -> list[fs.FileInfo]:
        with self._listing:
            if self.describe(folder).type != fs.FileType.Directory:
                raise FileNotFoundError(folder)
            if recursive or folder not in self._folders:
                return self._fetch_listing(folder, recursive)
            return list(self._folders[folder].values())

    def fetch(self, path: str, offset: int, size: int) -> bytes:
        """A range of a file. `HfFileSystem` would first ask the hub about the repository and the folder again."""
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(
            self._id, self._inside(path), repo_type=self._type, revision=self.commit, endpoint=self.fs.endpoint
        )
        headers = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        headers |= build_hf_headers(token=self.fs.token)
        reply = get_session().get(
            url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        hf_raise_for_status(reply)
        # A mirror may ignore the range, and send the whole file.
        return bytes(reply.content if reply.status_code == 206 else reply.content[offset : offset + size])

    def _fetch_listing(self, folder: str, recursive: bool) -> list[fs.FileInfo]:
        from huggingface_hub import HfApi, RepoFile

        entries = HfApi(self.fs.endpoint, self.fs.token).list_repo_tree(
            self._id, self._inside(folder) or None, recursive=recursive, revision=self.commit, repo_type=self._type
        )
        infos = []
        folders: dict[str, dict[str, fs.FileInfo]] = {folder: {}}
        for entry in entries:
            path = f"{self._root}/{entry.path}"
            if isinstance(entry, RepoFile):
                info = TaggedInfo(path, fs.FileType.File, size=entry.size)
                info.tag = entry.blob_id
            else:
                info = TaggedInfo(path, fs.FileType.Directory)
            folders.setdefault(posixpath.dirname(path), {})[path] = info
            infos.append(info)
        self._folders |= folders
        return infos

    def _inside(self, path: str) -> str:
        return path.removeprefix(self._root).lstrip("/")
