"""A repository on the Hugging Face hub, as it is at one commit. Paths leave the commit out, and so do file names."""

import logging
import posixpath
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from pyarrow import fs

from raypipe.config import StorageConfig
from raypipe.config.hub import NO_COMMIT, Repository
from raypipe.errors import without_secrets
from raypipe.storage.handlers import FsspecHandler, TaggedInfo
from raypipe.storage.hub_cache import Entry, HubCache
from raypipe.util.cache import cached, recall, remember
from raypipe.util.process_group import agree, in_process_group

logger = logging.getLogger(__name__)

_COMMIT = re.compile("[0-9a-f]{40}")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_OR_LOCAL = "If a local path was meant, it does not exist"
_OFFLINE = "the hub is offline, as HF_HUB_OFFLINE or HF_DATASETS_OFFLINE is set"
_redirected: set[str] = set()
"""The files for which the hub has sent this process to another host."""
_is_fetching = ContextVar("is_fetching", default=False)


class _NoRevisionError(OSError):
    pass


def pin(filesystem: fs.FileSystem, path: str, storage: StorageConfig, commit: str | None) -> fs.FileSystem:
    """The file system of a path's repository at a commit, by default the one that the path's revision has now."""
    if not (repository := Repository.of(path)):
        return filesystem
    hub, access = filesystem.handler.fs, storage.hub_access
    is_offline = access.is_offline or (access.are_datasets_offline and repository.type == "dataset")
    if not commit:
        wanted = storage.commits.get(repository)
        try:
            commit = _find_commit(hub, repository, wanted or repository.revision, is_offline)
        except _NoRevisionError:  # A branch may have been deleted, while the commit that a state holds still exists.
            storage.note_commit(repository, wanted or NO_COMMIT)
            raise
        if not wanted and in_process_group():  # A push may fall between the starts of two ranks.
            commit = agree(f"commit of {hub.endpoint} {repository.root}", commit)
        storage.note_commit(repository, commit)
    return fs.PyFileSystem(HubHandler(hub, repository, commit, is_offline))


def _find_commit(hub: Any, repository: Repository, revision: str, is_offline: bool) -> str:
    """Gives a revision's commit. If the hub cannot be asked, gives the one that this machine last saw."""
    from huggingface_hub import HfApi, constants

    key, reason = ["commit", hub.endpoint, repository.type, repository.id, revision], _OFFLINE
    seen = [tuple(one) for one in (recall(key), HubCache(repository).find_commit(revision)) if one]
    try:
        if not is_offline:
            api, seconds = HfApi(hub.endpoint, hub.token), constants.HF_HUB_ETAG_TIMEOUT
            fields: Any = ["sha"]  # Otherwise the reply names every file.
            with _advising():
                found = api.repo_info(
                    repository.id, repo_type=repository.type, revision=revision, timeout=seconds, expand=fields
                )
            if not found.sha:
                raise OSError(f"{hub.endpoint} does not tell the commit of {revision}")
            remember(key, [time.time(), found.sha])
            return found.sha
    except Exception as error:
        kind = type(error).__name__  # Versions of `huggingface_hub` differ in their HTTP library.
        # A firewall may leave a connection unanswered, but so may a busy hub, which is then worth waiting for.
        if not (kind == "ConnectError" or (kind == "ConnectTimeout" and (seen or _COMMIT.fullmatch(revision)))):
            raise
        reason = f"{hub.endpoint} cannot be reached ({error})"
    if _COMMIT.fullmatch(revision):
        return revision
    if not seen:
        raise OSError(f"{reason}, and this machine has never fetched the repository. {_OR_LOCAL}.")
    if not is_offline:
        logger.warning("%s, so %s is read as this machine last saw it.", reason, repository.id)
    return str(max(seen)[1])


@contextmanager
def _advising() -> Iterator[None]:
    """Replaces the hub's refusals, which advise on the arguments of its own functions."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise OSError(f"the repository is gated. Ask for access on its page of the hub, and then {_LOG_IN}.") from error
    except errors.RepositoryNotFoundError as error:
        raise OSError(
            f"the hub has no such repository, or shows it only to authenticated users ({error.response.status_code}). "
            f"If it is private, {_LOG_IN}. {_OR_LOCAL}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise _NoRevisionError("the repository has no such branch, tag or commit (Revision Not Found).") from error
    except errors.HFValidationError as error:
        raise OSError(str(error)) from error


@contextmanager
def _hiding_links() -> Iterator[None]:
    """Hides the signatures of links in the lines that the hub's HTTP library logs at the level INFO."""
    for name in "httpx", "httpx2":
        logging.getLogger(name).addFilter(_hide_link)
    outside = _is_fetching.set(True)
    try:
        yield
    finally:
        _is_fetching.reset(outside)


def _hide_link(record: logging.LogRecord) -> bool:
    if _is_fetching.get():
        record.msg, record.args = without_secrets(record.getMessage()), ()
    return True


class HubHandler(FsspecHandler):
    """The file system of a repository at one commit.

    A file counts as missing only if its folder's listing lacks it. So an error of the hub never means a missing file.
    """

    commit: str

    def __init__(self, hub: Any, repository: Repository, commit: str, is_offline: bool) -> None:
        super().__init__(hub)
        self.repository, self.commit, self._is_offline = repository, commit, is_offline
        self._cache = HubCache(repository)
        self._folders: dict[str, dict[str, fs.FileInfo]] = {}
        """The listings that were fetched whole, by the folders' paths."""
        self._trees: tuple[str, ...] = ()
        """The folders, each with a final slash, below which every listing was fetched."""
        self._listing = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return HubHandler, (self.fs, self.repository, self.commit, self._is_offline)

    def describe(self, path: str) -> fs.FileInfo:
        if path == self.repository.root:
            return fs.FileInfo(path, fs.FileType.Directory)
        folder, missing = posixpath.dirname(path), fs.FileInfo(path, fs.FileType.NotFound)
        with self._listing:
            if folder not in self._folders:
                is_inside = path.startswith(f"{self.repository.root}/")
                if not is_inside or self.describe(folder).type != fs.FileType.Directory:
                    return missing
                self._load_listing(folder, recursive=False)
            return self._folders[folder].get(path, missing)

    def list_folder(self, folder: str, recursive: bool) -> list[fs.FileInfo]:
        with self._listing:
            if self.describe(folder).type != fs.FileType.Directory:
                raise FileNotFoundError(folder)
            self._load_listing(folder, recursive)
            below = [path for path in self._folders if recursive and path.startswith(f"{folder}/")]
            return [info for path in (folder, *below) for info in self._folders[path].values()]

    def find_copy(self, path: str, tag: str, size: int) -> str | None:
        """Gives the local path of a file that the hub's own cache has."""
        return self._cache.find_file(self.commit, self._inside(path), tag, size)

    def fetch(self, path: str, offset: int, size: int) -> bytes:
        """Reads a range of a file. `HfFileSystem` would first ask the hub about the repository and the folder again."""
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        _, kind, name, _ = self.repository
        if self._is_offline or constants.HF_HUB_OFFLINE:
            command = f"hf download {name} --repo-type {kind} --revision {self.commit}"
            raise OSError(f"it is in no cache of this machine, and {_OFFLINE}. Fetch it with `{command}` first.")
        url = hf_hub_url(name, self._inside(path), repo_type=kind, revision=self.commit, endpoint=self.fs.endpoint)
        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}

        def get(url: str) -> Any:
            is_hub = url.startswith(f"{self.fs.endpoint}/")  # No other host may see the token.
            headers = wanted | build_hf_headers(token=self.fs.token if is_hub else False)
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            return get_session().get(url, headers=headers, follow_redirects=True, timeout=timeout)

        with _advising(), _hiding_links():
            location = _locate(url, self.fs.token) if url in _redirected else url
            if (reply := get(location)).status_code in (400, 401, 403, 404, 410) and location != url:
                _locate.cache_clear()  # Such a link expires.
                reply = get(url)
            hf_raise_for_status(reply)
        if not str(reply.url).startswith(f"{self.fs.endpoint}/"):
            _redirected.add(url)
        # A mirror may ignore the range, and send the whole file.
        return bytes(reply.content if reply.status_code == 206 else reply.content[offset : offset + size])

    def _load_listing(self, folder: str, recursive: bool) -> None:
        """A commit never changes, so its listings are kept on disk, for all ranks of a machine and for later runs."""
        if f"{folder}/".startswith(self._trees) or (folder in self._folders and not recursive):
            return
        root, inside = self.repository.root, self._inside(folder)
        key = ["listing", self.fs.endpoint, self.repository.type, self.repository.id, self.commit]
        whole = recall([*key, "", True]) or self._cache.list_tree(self.commit)
        if not whole and self._is_offline and recall([*key, inside, recursive]) is None:
            whole = self._cache.list_snapshot(self.commit)
        entries = whole or cached([*key, inside, recursive], lambda: self._fetch_listing(inside, recursive))
        folder, recursive = (root, True) if whole else (folder, recursive)
        folders: dict[str, dict[str, fs.FileInfo]] = {folder: {}}
        for name, size, tag in entries:
            info = TaggedInfo(f"{root}/{name}", fs.FileType.Directory if size is None else fs.FileType.File, size=size)
            info.tag = tag
            _enter(folders, info)
        self._folders |= folders
        self._trees += (f"{folder}/",) * recursive

    def _fetch_listing(self, folder: str, recursive: bool) -> list[Entry]:
        from huggingface_hub import HfApi, RepoFile

        if self._is_offline:
            raise OSError(f"{_OFFLINE}, and this machine has never fetched the commit {self.commit}.")
        _, kind, name, _ = self.repository
        api = HfApi(self.fs.endpoint, self.fs.token)
        with _advising():
            found = api.list_repo_tree(name, folder or None, recursive=recursive, revision=self.commit, repo_type=kind)
            return [
                (one.path, one.size, one.lfs.sha256 if one.lfs else one.blob_id)
                if isinstance(one, RepoFile)
                else (one.path, None, "")
                for one in found
                if isinstance(one, RepoFile) or not recursive
            ]

    def _inside(self, path: str) -> str:
        return path.removeprefix(self.repository.root).lstrip("/")


def _enter(folders: dict[str, dict[str, fs.FileInfo]], info: fs.FileInfo) -> None:
    """Enters a file in its folder's listing, and any new folders above it in theirs."""
    if (folder := posixpath.dirname(info.path)) not in folders:
        folders[folder] = {}
        _enter(folders, fs.FileInfo(folder, fs.FileType.Directory))
    folders[folder][info.path] = info


@lru_cache(2**14)
def _locate(url: str, token: str | None) -> str:
    """Gives a link to all of a file that lies on another host. Requests there do not count towards the hub's limit."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    headers = build_hf_headers(token=token)
    reply = get_session().head(url, headers=headers, follow_redirects=False, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    hf_raise_for_status(reply)
    return str(reply.next_request.url) if reply.next_request else url
