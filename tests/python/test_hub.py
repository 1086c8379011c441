"""Downloads, from a stand-in for the hub on this machine."""

import hashlib
import http.server
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import pipelines
from common import generate
from networks import edit_json

COMMIT = "1" * 40
OTHER_COMMIT = "abcdef" + "2" * 34
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
SCHEDULER = "scheduler/scheduler_config.json"
TINY = ["-m", "someone/tiny"]


class Handler(http.server.BaseHTTPRequestHandler):
    """As on the hub, a small file is behind a relative redirect, and a large one on another host."""

    def reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        hub.tokens[self.headers["Host"].split(":")[0]] = self.headers["Authorization"]
        _, owner, name, action, revision, file = map(unquote, self.path.split("/", 5))
        if (owner, name) != ("someone", "tiny") or hub.is_gated:
            return self.reply(401)
        if revision not in ("main", COMMIT, *hub.other_revisions):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit = OTHER_COMMIT if revision in hub.other_revisions else COMMIT
        folder = hub.other_revisions.get(revision, hub.folder)
        if not (folder / file).is_file():
            return self.reply(404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        whole, is_large = (folder / file).read_bytes(), file.endswith(".safetensors")
        tag = hashlib.sha256(whole) if is_large else hashlib.sha1(b"blob %d\0" % len(whole) + whole)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{tag.hexdigest()}"'}
        if action == "resolve":
            host = f"http://localhost:{hub.server_port}" if is_large else ""
            headers |= {"X-Linked-ETag": headers.pop("ETag"), "Location": host + self.path.replace(action, "stored")}
            return self.reply(302, headers | ({"X-Linked-Size": len(whole)} if is_large else {}))
        if self.command == "GET" and file in hub.errors:
            return self.reply(hub.errors[file], body=b'{"error": "Too many requests"}')
        if is_large and hub.zeroes:
            whole = whole[:-99] + bytes(99)
        if "Range" in self.headers and hub.has_ranges:
            first = int(self.headers["Range"].removeprefix("bytes=").split("-")[0])
            return self.reply(206, {"Content-Range": f"bytes {first}-{len(whole) - 1}/{len(whole)}"}, whole[first:])
        return self.reply(200, headers, whole)

    def do_GET(self):
        hub, body = self.server, self.do_HEAD()
        if not self.path.endswith(".safetensors"):
            self.wfile.write(body)
            return
        part = body[: min(hub.most_at_once, hub.most_in_all - hub.sent)]
        hub.sent += len(part)
        for start in range(0, len(part), 30_000):
            self.wfile.write(part[start : start + 30_000])
            time.sleep(hub.pause)
        if hub.stalls and len(part) < len(body):
            hub.stalled.set()
            hub.ended.wait(30)

    def log_message(self, *arguments):
        pass


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.requests, self.tokens, self.sent = folder, [], {}, 0
        self.other_revisions = {}
        self.stalled, self.ended = threading.Event(), threading.Event()
        self.recover()

    def recover(self):
        self.errors, self.zeroes, self.stalls, self.has_ranges, self.pause = {}, False, False, True, 0
        self.most_at_once = self.most_in_all = 1 << 40
        self.is_gated = False

    def stop(self):
        self.ended.set()
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(own_folders, tiny, tmp_path, monkeypatch):
    server = Hub(tiny)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    yield server
    server.stop()


@pytest.fixture
def works(binary, tiny):
    """Whether the hub's model gives the image of its folder."""
    return lambda: np.array_equal(generate(binary, *TINY, "--steps", 2), generate(binary, "-m", tiny, "--steps", 2))


def cached(tmp_path, file):
    return tmp_path / "hub/hub/models--someone--tiny/snapshots" / COMMIT / file


def test_a_model_is_downloaded_once(binary, hub, tiny, tmp_path):
    expected = generate(binary, "-m", tiny)
    assert np.array_equal(generate(binary, "-m", "someone/tiny"), expected)
    hub.requests.clear()
    shutil.rmtree(tmp_path / "cache")
    assert np.array_equal(generate(binary, "-m", "someone/tiny"), expected)
    assert hub.requests == []


def test_a_model_whose_files_are_gone_runs_from_its_packs_or_fetches_them(binary, hub, refused, tmp_path):
    expected = generate(binary, *TINY, "--steps", 2)
    shutil.rmtree(tmp_path / "hub")
    other = [*TINY, "--steps", 2, "--precision", "f32", "-W", 8]
    refused(["generate", *other], ["HF_HUB_OFFLINE"], env=os.environ | {"HF_HUB_OFFLINE": "1"})
    hub.requests.clear()
    assert np.array_equal(generate(binary, *TINY, "--steps", 2), expected) and hub.requests == []
    assert np.array_equal(generate(binary, *other), generate(binary, "-m", hub.folder, *other[2:]))


def test_python_s_library_reads_what_was_downloaded(hub, works, tiny, tmp_path):
    assert works()
    path = huggingface_hub.hf_hub_download(
        "someone/tiny", WEIGHTS, cache_dir=tmp_path / "hub/hub", local_files_only=True
    )
    assert Path(path).read_bytes() == (tiny / WEIGHTS).read_bytes()
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hub/hub").warnings


def test_a_cut_download_fails_and_the_next_run_resumes(refused, hub, works, tiny):
    hub.most_in_all = 50_000
    refused(["generate", *TINY], ["cannot download", "safetensors", "try again"])
    hub.recover()
    assert works() and hub.sent == (tiny / WEIGHTS).stat().st_size


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_resumed_download_is_right_whatever_was_kept(refused, hub, works, tmp_path, has_ranges):
    hub.most_in_all = 50_000
    refused(["generate", *TINY], ["cannot download"])
    next(tmp_path.rglob("*.incomplete")).write_bytes(bytes(50_000))
    hub.recover()
    hub.has_ranges = has_ranges
    assert works() and not list(tmp_path.rglob("*.incomplete"))


def test_a_link_that_is_slow_and_keeps_dropping_gets_there_in_one_run(hub, works, tiny, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    hub.most_at_once, hub.pause = 150_000, 0.25
    assert works() and hub.sent == (tiny / WEIGHTS).stat().st_size > hub.most_at_once


@pytest.mark.parametrize(("file", "status"), [(SCHEDULER, 429), (SCHEDULER, 404), (WEIGHTS, 403), (WEIGHTS, 503)])
def test_an_error_reply_is_not_stored(refused, hub, works, tmp_path, file, status):
    hub.errors[file] = status
    refused(["generate", *TINY], [file, status])
    assert not cached(tmp_path, file).exists() and not list(tmp_path.rglob("*.incomplete"))
    hub.recover()
    assert works()


def test_wrong_bytes_are_not_stored(refused, hub, works, tmp_path):
    hub.zeroes = True
    refused(["generate", *TINY], [WEIGHTS, "hash"])
    assert not list(tmp_path.rglob("*.incomplete"))
    hub.recover()
    assert works()


@pytest.mark.parametrize("file", [SCHEDULER, WEIGHTS, "model_index.json"])
def test_a_cache_that_holds_wrong_bytes_heals(hub, works, tiny, tmp_path, file):
    edit_json(tiny / SCHEDULER, beta_end=0.01)
    assert works()
    whole = cached(tmp_path, file).read_bytes()
    cached(tmp_path, file).write_bytes(whole[:-99] + bytes(99) if file == WEIGHTS else b'{"error": "Too many"}')
    shutil.rmtree(tmp_path / "cache")
    assert works() and cached(tmp_path, file).read_bytes() == whole


def test_four_at_once_download_each_file_once_and_leave_others_files_alone(binary, hub, tiny, tmp_path, monkeypatch):
    other = tmp_path / "hub/hub/models--someone--tiny/blobs/other.incomplete"
    other.parent.mkdir(parents=True)
    other.write_text("another program's")
    hub.pause, processes = 0.02, []
    for number in range(4):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache-{number}"))
        processes.append(subprocess.Popen([binary, "generate", *TINY, "--steps", "2", "-o", f"{number}.npy"]))
    assert [process.wait() for process in processes] == [0] * 4
    assert len({Path(f"{number}.npy").read_bytes() for number in range(4)}) == 1
    assert hub.sent == (tiny / WEIGHTS).stat().st_size and other.exists()


def test_a_download_that_fills_the_disk_frees_it(refused, hub, works, tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    refused(["generate", *TINY], ["HF_HOME", "free space"], preexec_fn=limit)
    assert not list(tmp_path.rglob("*.incomplete")) and works()


def test_the_token_goes_to_the_hub_alone_and_only_files_are_asked_for(hub, works, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert works() and hub.tokens == {"127.0.0.1": "Bearer secret", "localhost": None}
    assert all(path.startswith("/someone/tiny/") for path in hub.requests)


def test_an_unknown_id(refused, hub):
    refused(["generate", "-m", "someone/absent"], ["someone/absent", "check the name"])


def test_no_network_and_no_cache(refused, hub):
    hub.stop()
    refused(["generate", "-m", "someone/tiny"], ["someone/tiny", "network"])


def test_offline_mode_sends_nothing(refused, hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    refused(["generate", "-m", "someone/tiny"], ["HF_HUB_OFFLINE"])
    assert hub.requests == []


def test_a_download_that_stalls_or_is_killed_leaves_the_next_run_working(binary, refused, hub, tiny, monkeypatch):
    hub.most_in_all, hub.stalls = 5000, True
    process = subprocess.Popen([binary, "generate", "-m", "someone/tiny"], stderr=subprocess.DEVNULL)
    assert hub.stalled.wait(30)
    process.kill()
    process.wait()
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "2")
    refused(["generate", "-m", "someone/tiny"], ["safetensors", "2 s", "HF_HUB_DOWNLOAD_TIMEOUT"])
    hub.recover()
    assert np.array_equal(generate(binary, "-m", "someone/tiny"), generate(binary, "-m", tiny))


def test_only_the_fp16_weights_of_a_latent_model_are_downloaded(binary, hub, tmp_path):
    made, hub.folder = pipelines.pipeline("small-1"), tmp_path / "latent"
    made.save_pretrained(hub.folder)
    made.save_pretrained(hub.folder, variant="fp16")
    expected = generate(binary, "-m", "someone/tiny", "-p", "a cat", "--steps", 2)
    weights = {path for path in hub.requests if path.endswith(".safetensors") and "/resolve/" in path}
    assert len(weights) == 3 and all(".fp16." in path for path in weights)
    hub.requests.clear()
    shutil.rmtree(tmp_path / "cache")
    assert np.array_equal(generate(binary, "-m", "someone/tiny", "-p", "a cat", "--steps", 2), expected)
    assert hub.requests == []


def test_a_cache_that_knows_nothing_of_added_tokens_asks_for_them_or_does_without(binary, hub, tmp_path):
    hub.folder = tmp_path / "latent"
    pipelines.pipeline("small-1").save_pretrained(hub.folder)
    options = [*TINY, "-p", "a cat", "--steps", 2]
    expected = generate(binary, *options)
    for is_online in (True, False):
        hub.requests.clear()
        for folder in ("cache", "hub/hub/models--someone--tiny/.no_exist"):
            shutil.rmtree(tmp_path / folder)
        if not is_online:
            hub.stop()
        assert np.array_equal(generate(binary, *options), expected)
        assert any(path.endswith("added_tokens.json") for path in hub.requests) == is_online
        assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_such_a_cache_serves_though_the_hub_now_denies_access(binary, hub, tmp_path):
    hub.folder = tmp_path / "latent"
    pipelines.pipeline("small-1").save_pretrained(hub.folder)
    options = [*TINY, "-p", "a cat", "--steps", 2]
    expected = generate(binary, *options)
    for folder in ("cache", "hub/hub/models--someone--tiny/.no_exist"):
        shutil.rmtree(tmp_path / folder)
    hub.is_gated = True
    assert np.array_equal(generate(binary, *options), expected)


@pytest.mark.parametrize(
    ("name", "revision"),
    [
        ("someone/tiny@v1.0", "v1.0"),
        ("someone/tiny@refs/pr/3", "refs/pr/3"),
        ("someone/tiny@new%2Fbetas", "new/betas"),
        (f"someone/tiny@{OTHER_COMMIT}", OTHER_COMMIT),
        ("someone/tiny@abcdef2", "abcdef2"),
        ("https://huggingface.co/someone/tiny/tree/refs%2Fpr%2F3", "refs/pr/3"),
    ],
)
def test_a_revision_is_kept_beside_main_and_works_offline(binary, hub, works, tmp_path, monkeypatch, name, revision):
    other = shutil.copytree(hub.folder, tmp_path / "other")
    edit_json(other / SCHEDULER, beta_end=0.01)
    hub.other_revisions = {revision: other, OTHER_COMMIT: other}
    expected = generate(binary, "-m", other, "--steps", 2)
    assert not np.array_equal(expected, generate(binary, *TINY, "--steps", 2))
    assert np.array_equal(generate(binary, "-m", name, "--steps", 2), expected)
    assert hub.sent == (other / WEIGHTS).stat().st_size

    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert np.array_equal(generate(binary, "-m", name, "--steps", 2), expected) and works()
    cache = tmp_path / "hub/hub"
    path = huggingface_hub.hf_hub_download(
        "someone/tiny", SCHEDULER, revision=revision, cache_dir=cache, local_files_only=True
    )
    assert Path(path).read_bytes() == (other / SCHEDULER).read_bytes()
    assert not huggingface_hub.scan_cache_dir(cache).warnings


def test_a_folder_of_a_repository(binary, hub, tiny):
    hub.folder = tiny.parent
    image = generate(binary, "-m", "https://huggingface.co/someone/tiny/tree/main/tiny", "--steps", 2)
    assert np.array_equal(image, generate(binary, "-m", tiny, "--steps", 2))


@pytest.mark.parametrize(
    "name",
    [
        "someone/tiny/in/my #1.safetensors",
        "someone/tiny@main/in/my #1.safetensors",
        "https://huggingface.co/someone/tiny/blob/main/in/my%20%231.safetensors",
        "https://huggingface.co/someone/tiny/resolve/main/in/my%20%231.safetensors?download=true",
    ],
)
def test_one_file_is_downloaded_alone_and_once(refused, hub, tiny, tmp_path, name):
    file = "in/my #1.safetensors"
    (tiny / "in").mkdir()
    safetensors.numpy.save_file({"unknown": np.ones(3, np.float32)}, tiny / file)
    # It is no model, so the message shows which file was read.
    refused(["generate", "-m", name], [cached(tmp_path, file)])
    assert cached(tmp_path, file).read_bytes() == (tiny / file).read_bytes()
    assert all(unquote(path).endswith(file) for path in hub.requests)
    hub.requests.clear()
    refused(["generate", "-m", name], [cached(tmp_path, file)])
    assert hub.requests == []


def test_a_revision_or_a_file_that_the_hub_lacks(refused, hub):
    refused(["generate", "-m", "someone/tiny@v9"], ["someone/tiny", "no branch, tag or commit `v9`"])
    refused(["generate", "-m", "someone/tiny/absent.ckpt"], ["someone/tiny has no absent.ckpt"])
    refused(["generate", "-m", "models/sd/absent.ckpt"], ["models/sd/absent.ckpt does not exist", "no such model"])


def test_a_mistyped_path_or_another_address_is_not_looked_up(refused, hub):
    refused(["generate", "-m", "models/x.safetensors"], ["models/x.safetensors does not exist"])
    Path("models").mkdir()
    refused(["generate", "-m", "models/sd/x.safetensors"], ["models/sd/x.safetensors does not exist"])
    refused(["generate", "-m", "someone/tiny@../x"], ["does not exist"])
    refused(["generate", "-m", f"http://127.0.0.1:{hub.server_port}/someone/tiny"], ["not the address", "download"])
    assert hub.requests == []
