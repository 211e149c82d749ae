"""Tokenizers from a mirror of the hub, which serves files and no listing."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from raypipe import ConfigError, load_tokenizer
from tests.support import ROOT, documents
from tests.tokenize.test_inference_ids import data, save

SAVED = ROOT / "tests/stored/version-1/huggingface"
TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        answer = self.server.files.get(
            self.path.removeprefix(f"/{self.server.model}/resolve/{self.server.revision}/"), 404
        )
        if answer == "silence":
            self.server.finished.wait()
            return b""
        is_file = isinstance(answer, bytes)
        self.send_response(200 if is_file else answer)
        self.send_header("Content-Length", len(answer) if is_file else 0)
        if is_file:
            self.send_header("ETag", hashlib.sha1(answer).hexdigest())
        if is_file or self.server.has_hub_headers:
            self.send_header("X-Repo-Commit", "a" * 40)
        if answer == 404 and self.server.has_hub_headers:
            self.send_header("X-Error-Code", "EntryNotFound")
        if answer == 401 and self.server.has_hub_headers:
            self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()
        return answer if is_file else b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *details):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.model, server.has_hub_headers, server.finished = "some/model", False, threading.Event()
    server.revision = "main"
    server.files = {file.name: file.read_bytes() for file in SAVED.iterdir()}
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "raypipe"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    # The hub's client would otherwise wait and retry for minutes.
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 5)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.finished.set()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("has_hub_headers", [False, True])
@pytest.mark.parametrize("template", [None, "{{ messages }}"])
def test_a_tokenizer_loads_with_the_optional_files_that_the_model_has(mirror, has_hub_headers, template):
    mirror.has_hub_headers = has_hub_headers
    mirror.files |= {TEMPLATE: template.encode()} if template else {}
    tokenizer = load_tokenizer(mirror.model)
    assert (tokenizer.fingerprint, tokenizer.chat_template) == (load_tokenizer(SAVED).fingerprint, template)


@pytest.mark.parametrize("failure", ["silence", 403, 429, 503])
def test_no_answer_never_passes_for_a_missing_chat_template(mirror, monkeypatch, failure):
    mirror.files[TEMPLATE] = failure
    if failure == "silence":
        ask = file_download.get_hf_file_metadata
        impatient = lambda url, timeout, **rest: ask(url, timeout=0.05 if TEMPLATE in url else timeout, **rest)  # noqa: E731
        monkeypatch.setattr(file_download, "get_hf_file_metadata", impatient)
    with pytest.raises(ConfigError, match=f"did not say whether 'some/model' has a {TEMPLATE}"):
        load_tokenizer(mirror.model)


@pytest.mark.parametrize("has_hub_headers", [False, True])
def test_a_tokenizer_that_loaded_once_loads_while_the_hub_is_down_and_offline(
    mirror, monkeypatch, tmp_path, has_hub_headers
):
    mirror.has_hub_headers = has_hub_headers
    expected = load_tokenizer(mirror.model).files.contents
    mirror.files = dict.fromkeys(
        [*mirror.files, TEMPLATE, TOOL_TEMPLATE, "config.json", "special_tokens_map.json"], 503
    )
    if has_hub_headers:
        monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "empty"))
    assert load_tokenizer(mirror.model).files.contents == expected
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "also empty"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_tokenizer(mirror.model).files.contents == expected


def test_a_model_that_is_not_there_is_named(mirror):
    with pytest.raises(ConfigError, match="'other/model' is no file or folder.*tokenizer.json.*404"):
        load_tokenizer("other/model")


def test_every_file_comes_from_the_revision(mirror):
    mirror.revision = "v2"
    mirror.files |= {TEMPLATE: b"{{ 1 }}", TOOL_TEMPLATE: b"{{ 2 }}"}
    tokenizer = load_tokenizer({"path": mirror.model, "revision": "v2"})
    assert (tokenizer.chat_template, tokenizer.tool_template) == ("{{ 1 }}", "{{ 2 }}")
    with pytest.raises(ConfigError, match="tokenizer.json at revision 'v3'"):
        load_tokenizer({"path": mirror.model, "revision": "v3"})


@pytest.mark.parametrize(("has_hub_headers", "cause"), [(True, "is a gated repository"), (False, "private or gated")])
def test_a_gated_repository_says_to_log_in(mirror, has_hub_headers, cause):
    mirror.has_hub_headers, mirror.files = has_hub_headers, dict.fromkeys(mirror.files, 401)
    with pytest.raises(ConfigError, match=f"{cause}.*log in with `hf auth login`"):
        load_tokenizer(mirror.model)


@pytest.mark.model
def test_a_hub_name_that_transformers_routes_to_its_own_file_keeps_those_ids_when_saved(mirror, tmp_path):
    from transformers import AutoTokenizer

    folder = save(tmp_path / "t", "prepending", tokenizer_class="LlamaTokenizer")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    mirror.model = "deepseek-ai/deepseek-coder-small"
    mirror.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    routed, path = load_tokenizer(mirror.model), data(tmp_path, prompt=" a", completion="b")
    routed.save(tmp_path / "saved")
    asked = routed.encode(" a")
    assert AutoTokenizer.from_pretrained(folder).encode(" a") != asked
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode(" a") == asked
    assert documents(path, mirror.model)[0][:-2] == documents(path, tmp_path / "saved")[0][:-2] == asked
    assert routed.chat_identity == load_tokenizer(folder).chat_identity
