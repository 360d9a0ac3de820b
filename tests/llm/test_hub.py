"""Loading by name, with the real client and a hub of the test's own on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.support.decoders import WEIGHTS, write
from tests.support.vocabularies import write_tokenizer
from uopc import llm

NAME = "owner/model"


class Handler(BaseHTTPRequestHandler):
    """Serves the server's `folder`, unless it has a `fault`: a status and the hub's error code."""

    def do_HEAD(self):
        path = self.server.folder / self.path.split("/", 5)[-1]
        usual = (200, "") if path.is_file() else (404, "EntryNotFound")
        status, code = self.server.fault or usual
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (folder := tmp_path / "files").mkdir()
    write_tokenizer(write(folder, eos_token_id=4), chat_template="old")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [4, 5]}))
    (folder / "chat_template.jinja").write_text("new")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.fault = folder, None
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its tries.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_that_fails_is_not_an_absent_file(hub, tmp_path):
    model = llm.load(NAME)
    tokenizer, hub.fault = model.tokenizer, (503, "")
    for use, file in (
        (lambda: model.generate([1]), "generation_config.json"),
        (lambda: tokenizer.chat_template, "chat_template.jinja"),
        (lambda: model.save(tmp_path / "saved"), "chat_template.jinja"),
        (lambda: llm.load("owner/other"), "config.json"),
    ):
        with pytest.raises(ConnectionError, match=f"cannot reach the hub for {file}.*503"):
            use()
    hub.fault = None
    assert (model.stop_tokens, tokenizer.chat_template) == ({4, 5}, "new")


def test_a_file_that_the_hub_lacks_is_not_asked_for_again(hub, recwarn):
    (hub.folder / "generation_config.json").unlink()
    for hub.fault in None, (503, ""):
        assert llm.load(NAME).stop_tokens == {4}
    assert not recwarn


def test_offline_mode_makes_do_with_the_cache_and_says_so(hub, monkeypatch):
    (hub.folder / "model.safetensors").rename(hub.folder / "shard.safetensors")
    index = {"weight_map": dict.fromkeys(WEIGHTS, "shard.safetensors")}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for file in "config.json", "model.safetensors.index.json", "shard.safetensors":
        hf_hub_download(NAME, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = llm.load(NAME)
    with pytest.warns(UserWarning, match=r"taken to have no generation_config\.json"):
        assert model.stop_tokens == {4}
    with pytest.raises(FileNotFoundError, match="is cached, and HF_HUB_OFFLINE is set"):
        llm.load("owner/other")


@pytest.mark.parametrize(
    ("name", "fault", "error", "cause"),
    [
        (NAME, (401, "GatedRepo"), PermissionError, "is gated: accept its terms.* log in"),
        (NAME, (403, "GatedRepo"), PermissionError, "is gated: accept its terms.* log in"),
        (NAME, (403, ""), PermissionError, r"withholds config\.json.* log in"),
        (NAME, (404, ""), FileNotFoundError, r"has no config\.json"),
        (NAME, (401, "RepoNotFound"), FileNotFoundError, "if it is private, log in"),
        (NAME, (404, "EntryNotFound"), FileNotFoundError, r"has no config\.json"),
        (NAME + "-GGUF", (404, "EntryNotFound"), ValueError, "GGUF is unsupported"),
    ],
)
def test_a_refusal_says_what_to_do(hub, name, fault, error, cause):
    hub.fault = fault
    with pytest.raises(error, match=cause):
        llm.load(name)
