"""A Hugging Face hub and a plain web server on loopback. Both note their requests, and fail when they are told to."""

import hashlib
import json
import math
import posixpath
import re
import time
import uuid
from contextlib import contextmanager
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from huggingface_hub import HfApi, constants, hf_api, hf_hub_url

from tests.serving import in_background


class Server:
    """`answer(path, query, token)` gives a reply's status, headers and body."""

    def __init__(self):
        self.requests, self.sent, self.tokens = [], 0, set()
        """Each request's path and query, the bytes of all bodies, and the tokens that were shown."""
        self.failure = lambda url: None
        """Is given each request's path and query. A status that it returns is the reply."""

    @contextmanager
    def running(self):
        server = _Listener(("127.0.0.1", 0), _Handler)
        server.owner, self.url = self, f"http://127.0.0.1:{server.server_port}"
        with in_background(server):
            yield self

    def fail(self, pattern, status, times=10**9):
        """The next requests whose URL matches get this status."""
        left = iter(range(times))
        self.failure = lambda url: re.search(pattern, url) and next(left, None) is not None and status


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        owner, parts = self.server.owner, urlsplit(self.path)
        owner.requests.append(url := unquote(self.path))
        owner.tokens.add(token := self.headers.get("Authorization", "").removeprefix("Bearer "))
        if status := owner.failure(url):
            headers, body = {}, b""
        else:
            status, headers, body = owner.answer(parts.path, parse_qs(parts.query), token)
        if status == 200 and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            status, body = 206, body[int(asked[1]) : int(asked[2] or len(body)) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.server.owner.sent += len(body)
        self.wfile.write(body)

    def log_message(self, *details):
        pass


class Site(Server):
    """Serves a folder, with a page of links for each folder in it."""

    def __init__(self, folder, has_etags=True):
        super().__init__()
        self.folder, self.has_etags = folder, has_etags

    def answer(self, path, query, token):
        found = self.folder / unquote(path).lstrip("/")
        if found.is_file():
            data = found.read_bytes()
            return 200, {"ETag": f'"{_hash(data)}"'} if self.has_etags else {}, data
        if not found.is_dir():
            return 404, {}, b""
        if not path.endswith("/"):
            return 301, {"Location": f"{path}/"}, b""
        names = ["../", "./", "?C=N", *(each.name + "/" * each.is_dir() for each in found.iterdir())]
        return 200, {"Content-Type": "text/html"}, "".join(f'<a href="{name}">link</a>' for name in names).encode()


class Hub(Server):
    """Has repositories of data sets or models, with their commits, branches and listings in pages.

    As on the real one, the contents of Parquet and compressed files lie on another server, `cdn`, behind signed links.
    """

    page_size = 1000

    def __init__(self):
        super().__init__()
        self.commits, self.branches, self._listings = {}, {}, {}
        self.gated = {}
        """For each gated repository, the token that opens its files."""
        self.signature = "first"
        """Links with any other have expired."""
        self.link_options = ""
        """This ends each link."""
        self.closed_until, self.refused = 0, 0
        """The time until which it answers 429, and how often it has."""

    @contextmanager
    def running(self):
        with super().running(), Server().running() as self.cdn:
            self.cdn.answer = self.answer_link
            yield self

    def push(self, repo, files, branch="main"):
        """Commit files, given as bytes by their paths, on top of a branch. None deletes one. Gives the commit."""
        merged = self.commits.get((repo, self.branches.get((repo, branch))), {}) | files
        commit = self.branches[repo, branch] = _hash(uuid.uuid4().bytes)
        self.commits[repo, commit] = {path: data for path, data in merged.items() if data is not None}
        return commit

    def answer_link(self, path, query, token):
        repo, commit, inner = (query[name][0] for name in ("repo", "commit", "path"))
        return (200, {}, self.commits[repo, commit][inner]) if path == f"/{self.signature}" else (403, {}, b"")

    def answer(self, path, query, token):
        if (seconds := self.closed_until - time.monotonic()) > 0:
            self.refused += 1
            return 429, {"RateLimit": f'"resolvers";r=0;t={math.ceil(seconds)}'}, b""
        route = r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        found = re.fullmatch(route, path)
        repo, action, revision, inner = map(unquote, found.groups("")) if found else [""] * 4
        if repo not in {name for name, _ in self.commits}:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""  # The hub does not tell private ones from missing ones.
        commit = self.branches.get((repo, revision or "main"), revision)
        if (files := self.commits.get((repo, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action in ("", "revision"):
            return 200, {}, json.dumps({"id": repo, "sha": commit}).encode()
        if action == "resolve" and self.gated.get(repo, token) != token:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if action == "resolve" and inner in files:
            entry, headers = _describe(inner, files[inner]), {"X-Repo-Commit": commit}
            if "lfs" not in entry:
                return 200, headers | {"ETag": f'"{entry["oid"]}"'}, files[inner]
            link = f"{self.cdn.url}/{self.signature}?repo={repo}&commit={commit}&path={quote(inner)}"
            link += self.link_options
            linked = {"X-Linked-ETag": f'"{entry["lfs"]["oid"]}"', "X-Linked-Size": entry["size"], "Location": link}
            return 302, headers | linked, b""
        is_recursive = query.get("recursive", [""])[0].lower() == "true"
        if action == "tree" and (entries := self._list(repo, commit, inner, is_recursive)):
            stop = (start := int(query.get("cursor", [0])[0])) + self.page_size
            link = {"Link": f'<{self.url}{path}?recursive={is_recursive}&cursor={stop}>; rel="next"'}
            return 200, link if stop < len(entries) else {}, json.dumps(entries[start:stop]).encode()
        return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""

    def _list(self, repo, commit, folder, is_recursive):
        if (key := (commit, folder, is_recursive)) not in self._listings:
            self._listings[key] = _tree(self.commits[repo, commit], folder, is_recursive)
        return self._listings[key]


def _describe(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": _hash(data)}
    large = {"oid": _hash(data, "sha256"), "size": len(data), "pointerSize": 130}
    return entry | {"lfs": large} if path.endswith((".parquet", ".gz", ".zst")) else entry


def _tree(files, folder, is_recursive):
    entries = {}
    for path, data in files.items():
        entries[path] = _describe(path, data)
        while path := posixpath.dirname(path):
            entries[path] = {"type": "directory", "path": path, "oid": _hash(path.encode())}
    inside = sorted(path for path in entries if path.startswith(posixpath.join(folder, "")))
    return [entries[path] for path in inside if is_recursive or posixpath.dirname(path) == folder]


@lru_cache(64)
def _hash(data, name="sha1"):
    return hashlib.new(name, data).hexdigest()


def lead_to(url, home, patch):
    """Makes names and `hf://` paths lead to a hub, in this process and in those that it starts, with empty caches."""
    variables = {"HF_ENDPOINT": url, "HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_HUB_DISABLE_XET": 1}
    for name, value in (variables | {"RAYPIPE_CACHE_DIR": home / "raypipe"}).items():
        patch.setenv(name, str(value))
    values = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in values.items():
        patch.setattr(constants, name, value)
    patch.setattr(hf_api.api, "endpoint", url)  # Functions such as `list_repo_files` are its methods.
    assert_on_loopback()
    for name in "HF_DATASETS_OFFLINE", "HF_HUB_OFFLINE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
        patch.delenv(name, raising=False)


def assert_on_loopback():
    """Any process that is to ask for a data set calls this first, as the libraries read their endpoint at import."""
    for url in constants.ENDPOINT, HfApi().endpoint, hf_api.api.endpoint, hf_hub_url("a/b", "c", repo_type="dataset"):
        assert urlsplit(url).hostname == "127.0.0.1", url


def keeping_data_sets_on_loopback(send, stopped):
    """Wraps the method that sends each HTTP request. `stopped` gains the URLs, since a library may hide the error."""

    def guarded(transport, request):
        url = urlsplit(str(request.url))
        if url.hostname != "127.0.0.1" and "datasets" in f"{url.hostname}{url.path}":
            stopped.append(url.geturl())
            raise AssertionError(f"A test asked for {url.geturl()}.")
        return send(transport, request)

    return guarded


def datasets_library(patch):
    """Gives `datasets`, set to ask the hub on loopback and nothing else. It would ask other hosts too."""
    import datasets

    values = {
        "HF_ENDPOINT": constants.ENDPOINT,
        "HUB_DATASETS_URL": constants.ENDPOINT + "/datasets/{repo_id}/resolve/{revision}/{path}",
        "HF_DATASETS_CACHE": Path(constants.HF_HUB_CACHE).with_name("datasets"),
        "DOWNLOADED_DATASETS_PATH": Path(constants.HF_HUB_CACHE).with_name("downloads"),
    }
    off = ["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"]
    assert_on_loopback()
    for name, value in (values | dict.fromkeys(off, False)).items():
        patch.setattr(datasets.config, name, value)
    return datasets
