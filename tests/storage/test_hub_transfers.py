"""Retries and resumed downloads, against a stand-in for the Hub on loopback."""

import math
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download
from support.mock_hub import MockHub, etag_of

from offload.base.errors import CheckpointError, OffloadError, UsageError
from offload.storage import hub_client
from offload.storage.hub import HubOptions, Repository

NAME, DATA = "model.safetensors", random.Random(0).randbytes(1_000_000)
ETAG = etag_of(NAME, DATA)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `waits` are those between tries, which pass on a clock of their own."""
    server = MockHub(tmp_path / "served", tmp_path / "cache")
    server.folder.mkdir()
    (server.folder / "config.json").write_text("{}")
    (server.folder / NAME).write_bytes(DATA)
    server.install(monkeypatch)
    server.blobs, server.waits = server.cache / "models--test--model/blobs", []
    clock = SimpleNamespace(
        sleep=server.waits.append, monotonic=lambda: sum(server.waits), time=time.time
    )
    monkeypatch.setattr(hub_client, "time", clock)
    yield server
    server.close()


def download(name="test/model", **options):
    repository = Repository(name, HubOptions(**options))
    repository.download([repository.open(NAME)])
    repository.mark_loaded()
    return (repository.path / NAME).read_bytes()


def leave_partial(hub, data, name=f"{ETAG}.incomplete"):
    hub.blobs.mkdir(parents=True)
    (hub.blobs / name).write_bytes(data)


def wait_for_partial(hub, size):
    path, deadline = hub.blobs / f"{ETAG}.incomplete", time.monotonic() + 240
    while not (path.exists() and path.stat().st_size == size):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("where", ["hub HEAD .*config", "hub HEAD .*tensors", "storage GET"])
@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "17"}, 17),
        (503, {"Retry-After": "17"}, 17),
        (429, {"RateLimit": '"resolvers";r=0;t=290'}, 290),
        (500, {"RateLimit": '"resolvers";r=2999;t=290'}, 0.5),
        (429, {"Retry-After": "soon"}, 0.5),
        (None, {}, 0.5),
    ],
)
def test_a_retry_waits_as_long_as_it_is_asked_to(hub, where, status, headers, seconds):
    hub.fail(where, status=status, headers=headers)
    assert Repository("test/model", HubOptions()).open(NAME).read(8, 100) == DATA[8:108]
    assert hub.waits == [seconds]


def test_retry_after_as_a_date(hub):
    hub.fail("", status=429, headers={"Retry-After": formatdate(time.time() + 400, usegmt=True)})
    assert download() == DATA
    assert hub.waits == [pytest.approx(350, abs=50)]


@pytest.mark.parametrize(
    ("how", "waits", "cause"),
    [
        ({"status": 503}, [0.5, 1, 2, 4, 8, 16], "answered 503"),
        ({"status": 429, "headers": {"Retry-After": 300}}, [300, 300], "wait of 300 s"),
        ({"status": 429, "headers": {"Retry-After": 86400}}, [], "wait of 86400 s"),
        ({"status": 400}, [], "answered 400"),
        ({"cut_at": 1000}, [0.5, 1, 2, 4, 8, 16], "is kept"),
    ],
)
def test_retries_are_bounded(hub, how, waits, cause):
    hub.fail("storage GET", times=math.inf, **how)
    with pytest.raises(CheckpointError, match=f"{NAME}.*{cause}"):
        download()
    assert hub.waits == waits


def test_a_download_outlasts_any_number_of_drops_while_it_advances(hub):
    for end in range(50_000, len(DATA), 50_000):
        hub.fail("storage GET", cut_at=end)
    assert download() == DATA
    assert hub.sent[NAME] == len(DATA)


def test_a_stalled_connection_is_given_up(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    hub.fail("storage GET", cut_at=1000, stalls=True)
    assert download() == DATA


def test_a_file_too_large_for_one_request(hub, monkeypatch):
    monkeypatch.setattr(hub_client, "MOST_BYTES_A_REQUEST", 400_000)
    assert download() == DATA
    ranges = [each.range for each in hub.requests if each.line.startswith("storage")]
    assert ranges == ["bytes=0-399999", "bytes=400000-799999", "bytes=800000-999999"]


def test_a_mirror_that_ignores_ranges(hub):
    hub.ignores_ranges = True
    assert Repository("test/model", HubOptions()).open(NAME).read(70_000, 9) == DATA[70_000:70_009]
    hub.fail("storage GET", cut_at=300_000)
    assert download() == DATA


def test_a_failed_download_resumes_in_the_room_that_the_rest_needs(hub, monkeypatch):
    fault = hub.fail("storage GET", times=math.inf, cut_at=700_000)
    with pytest.raises(CheckpointError):
        download()
    fault.times, usage = 0, shutil.disk_usage(hub.folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=299_999))
    with pytest.raises(OffloadError, match="needs 300 kB"):
        download()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=300_000))
    assert download() == DATA
    path = hf_hub_download("test/model", NAME)
    assert os.readlink(path) == f"../../blobs/{ETAG}"
    assert hub.sent[NAME] == len(DATA)
    assert not list(hub.blobs.glob("*.incomplete"))


def test_ctrl_c_ends_a_stalled_download_which_then_resumes(hub):
    hub.fail("storage GET", cut_at=600_000, stalls=True)

    def press():
        wait_for_partial(hub, 600_000)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        download()
    hub.closed.set()
    assert download() == DATA
    assert hub.sent[NAME] < 1.5 * len(DATA)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_download_resumes(hub, number):
    hub.fail("storage GET", cut_at=600_000, stalls=True)
    code = (
        "from offload.storage.hub import HubOptions, Repository\n"
        f"Repository('test/model', HubOptions()).fetch({NAME!r})"
    )
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": "0"}
    settings["HF_HUB_DOWNLOAD_TIMEOUT"] = "1000"
    child = subprocess.Popen([sys.executable, "-c", code], env=os.environ | settings)
    try:
        wait_for_partial(hub, 600_000)
        child.send_signal(number)
        assert child.wait(60) == -number
    finally:
        child.kill()
    assert download() == DATA
    assert hub.sent[NAME] == len(DATA)


@pytest.mark.parametrize(
    ("left", "name", "sent"),
    [
        pytest.param(DATA[:400_000], f"{ETAG}.1a2b3c4d.incomplete", 600_000, id="of hf download"),
        pytest.param(DATA, f"{ETAG}.incomplete", 0, id="whole"),
        pytest.param(bytes(400_000), f"{ETAG}.incomplete", 1_600_000, id="damaged"),
        pytest.param(DATA + b"more", f"{ETAG}.incomplete", 1_000_000, id="too long"),
    ],
)
def test_what_an_earlier_download_left(hub, left, name, sent):
    leave_partial(hub, left, name)
    assert download() == DATA
    assert hub.sent.get(NAME, 0) == sent
    assert [path.name for path in hub.blobs.iterdir()] == [ETAG]


@pytest.mark.parametrize("name", [NAME, "config.json"])
def test_a_file_that_arrives_damaged_is_not_kept(hub, name):
    hub.fail(f"{'storage' if name == NAME else 'hub'} GET .*{name}", damages=True)
    with pytest.raises(CheckpointError, match=f"{name} of test/model .* another checksum"):
        Repository("test/model", HubOptions()).fetch(name)
    assert not list(hub.blobs.iterdir())


def test_a_failed_forced_download_leaves_the_cached_file(hub):
    download()
    hub.fail("storage GET", times=math.inf, cut_at=1000)
    with pytest.raises(CheckpointError):
        download(force_download=True)
    assert download(local_files_only=True) == DATA


def test_downloads_at_the_same_time_share_the_work(hub):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(download, ["test/model"] * 4)) == [DATA] * 4
    assert hub.sent[NAME] == len(DATA)


def test_a_file_that_another_repository_shares_is_not_downloaded(hub, monkeypatch):
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.repositories["test/copy"], hub.xet_hashes[NAME] = hub.folder, "a" * 64
    download()
    assert store.publish_blob_to_shared_store(
        blob_path=str(hub.blobs / ETAG),
        xet_hash="a" * 64,
        cache_dir=hub.cache,
        expected_size=len(DATA),
    )
    assert download("test/copy") == DATA
    assert hub.sent[NAME] == len(DATA)


def test_the_token_goes_only_to_the_hub(hub):
    hub.pages_elsewhere = True
    for number in range(12):
        (hub.folder / f"{number}.txt").write_text("")
    repository = Repository("test/model", HubOptions(token="hf_mine"))
    assert len(repository.list_files(".txt")) == 12
    hub.fail("storage GET /stored", cut_at=1000)
    repository.open(NAME).read(0, 2000)
    assert download(token="hf_mine") == DATA
    tokens = {(each.line.split()[0], each.token) for each in hub.requests}
    assert tokens == {("hub", "Bearer hf_mine"), ("storage", None)}


def test_names_that_lead_out_of_the_cache_are_refused(hub):
    hub.etags[NAME] = "../../elsewhere"
    with pytest.raises(CheckpointError, match="no valid commit and ETag"):
        download()
    with pytest.raises(UsageError, match="must lie inside"):
        download(revision="../main")
