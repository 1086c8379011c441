"""Downloads, from a stand-in for the hub on this machine."""

import hashlib
import http.server
import shutil
import subprocess
import threading

import numpy as np
import pytest

import pipelines
from common import generate


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        prefix = "/someone/tiny/resolve/main/"
        file = self.server.folder / self.path.removeprefix(prefix)
        status = 401 if not self.path.startswith(prefix) else 200 if file.is_file() else 404
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", "1" * 40)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body[:5000] if self.server.cuts else body)
        if self.server.stalls and len(body) > 5000:
            self.server.stalled.set()
            self.server.ended.wait(30)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(own_folders, tiny, tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.cuts, server.requests = tiny, False, []
    server.stalls, server.stalled, server.ended = False, threading.Event(), threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    yield server
    server.ended.set()
    server.shutdown()
    server.server_close()


def test_a_model_is_downloaded_once(binary, hub, tiny, tmp_path):
    expected = generate(binary, "-m", tiny)
    assert np.array_equal(generate(binary, "-m", "someone/tiny"), expected)
    hub.requests.clear()
    shutil.rmtree(tmp_path / "cache")
    assert np.array_equal(generate(binary, "-m", "someone/tiny"), expected)
    assert hub.requests == []


def test_a_cut_download_fails_and_the_next_run_works(binary, refused, hub, tiny):
    hub.cuts = True
    refused(["generate", "-m", "someone/tiny"], ["cannot download", "safetensors", "try again"])
    hub.cuts = False
    assert np.array_equal(generate(binary, "-m", "someone/tiny"), generate(binary, "-m", tiny))


def test_an_unknown_id(refused, hub):
    refused(["generate", "-m", "someone/absent"], ["someone/absent", "check the name"])


def test_no_network_and_no_cache(refused, hub):
    hub.shutdown()
    hub.server_close()
    refused(["generate", "-m", "someone/tiny"], ["someone/tiny", "network"])


def test_offline_mode_sends_nothing(refused, hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    refused(["generate", "-m", "someone/tiny"], ["HF_HUB_OFFLINE"])
    assert hub.requests == []


def test_a_download_that_stalls_or_is_killed_leaves_the_next_run_working(binary, refused, hub, tiny, monkeypatch):
    hub.cuts = hub.stalls = True
    process = subprocess.Popen([binary, "generate", "-m", "someone/tiny"], stderr=subprocess.DEVNULL)
    assert hub.stalled.wait(30)
    process.kill()
    process.wait()
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "2")
    refused(["generate", "-m", "someone/tiny"], ["safetensors", "2 s", "HF_HUB_DOWNLOAD_TIMEOUT"])
    hub.cuts = hub.stalls = False
    assert np.array_equal(generate(binary, "-m", "someone/tiny"), generate(binary, "-m", tiny))


def test_only_the_fp16_weights_of_a_latent_model_are_downloaded(binary, hub, tmp_path):
    made, hub.folder = pipelines.pipeline("small-1"), tmp_path / "latent"
    made.save_pretrained(hub.folder)
    made.save_pretrained(hub.folder, variant="fp16")
    expected = generate(binary, "-m", "someone/tiny", "-p", "a cat", "--steps", 2)
    weights = {path for path in hub.requests if path.endswith(".safetensors")}
    assert len(weights) == 3 and all(".fp16." in path for path in weights)
    hub.requests.clear()
    shutil.rmtree(tmp_path / "cache")
    assert np.array_equal(generate(binary, "-m", "someone/tiny", "-p", "a cat", "--steps", 2), expected)
    assert hub.requests == []
