"""A Hugging Face hub and a plain web server on loopback. Both note their requests, and fail when they are told to."""

import hashlib
import json
import posixpath
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants, hf_hub_url


class Server:
    """`answer(path, query)` gives a reply's status, headers and body."""

    def __init__(self):
        self.requests = []
        self.failure = lambda url: None
        """Is given each request's path and query. A status that it returns is the reply."""

    @contextmanager
    def running(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.owner, self.url = self, f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield self
        finally:
            server.shutdown()
            server.server_close()
            thread.join()

    def fail(self, pattern, status, times=10**9):
        """The next requests whose URL matches get this status."""
        left = iter(range(times))
        self.failure = lambda url: re.search(pattern, url) and next(left, None) is not None and status


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        owner, parts = self.server.owner, urlsplit(self.path)
        owner.requests.append(url := unquote(self.path))
        if status := owner.failure(url):
            headers, body = {}, b""
        else:
            status, headers, body = owner.answer(parts.path, parse_qs(parts.query))
        if status == 200 and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *details):
        pass


class Site(Server):
    """Serves a folder, with a page of links for each folder in it."""

    def __init__(self, folder, has_etags=True):
        super().__init__()
        self.folder, self.has_etags = folder, has_etags

    def answer(self, path, query):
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
    """Has repositories of data sets, with their commits, branches and listings in pages."""

    page_size = 1000

    def __init__(self):
        super().__init__()
        self.commits, self.branches = {}, {}

    def push(self, repo, files, branch="main"):
        """Commit files, given as bytes by their paths, on top of a branch. None deletes one. Gives the commit."""
        merged = self.commits.get((repo, self.branches.get((repo, branch))), {}) | files
        commit = self.branches[repo, branch] = _hash(f"commit {len(self.commits)}".encode())
        self.commits[repo, commit] = {path: data for path, data in merged.items() if data is not None}
        return commit

    def answer(self, path, query):
        route = r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        found = re.fullmatch(route, path)
        repo, action, revision, inner = map(unquote, found.groups("")) if found else [""] * 4
        if repo not in {name for name, _ in self.commits}:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""  # The hub does not tell private ones from missing ones.
        commit = self.branches.get((repo, revision or "main"), revision)
        if (files := self.commits.get((repo, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action in ("", "revision"):
            return 200, {}, json.dumps({"id": repo, "sha": commit}).encode()
        if action == "resolve" and inner in files:
            return 200, {"ETag": f'"{_hash(files[inner])}"', "X-Repo-Commit": commit}, files[inner]
        is_recursive = query.get("recursive", [""])[0].lower() == "true"
        if action == "tree" and (entries := _tree(files, inner, is_recursive)):
            stop = (start := int(query.get("cursor", [0])[0])) + self.page_size
            link = {"Link": f'<{self.url}{path}?recursive={is_recursive}&cursor={stop}>; rel="next"'}
            return 200, link if stop < len(entries) else {}, json.dumps(entries[start:stop]).encode()
        return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""


def _tree(files, folder, is_recursive):
    entries = {}
    for path, data in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(data), "oid": _hash(data)}
        while path := posixpath.dirname(path):
            entries[path] = {"type": "directory", "path": path, "oid": _hash(path.encode())}
    inside = sorted(path for path in entries if path.startswith(posixpath.join(folder, "")))
    return [entries[path] for path in inside if is_recursive or posixpath.dirname(path) == folder]


def _hash(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serve(monkeypatch):
    """A hub that `hf://datasets/...` paths lead to, in this process and in those that it starts."""
    with Hub().running() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert hf_hub_url("a/b", "c", repo_type="dataset", endpoint=hub.url).startswith(hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub
