"""`offload cache` lists and removes downloads. huggingface_hub's own scan is the reference."""

import gc
import json
import shutil
import threading
from contextlib import closing, suppress

import pytest
import torch
from huggingface_hub import scan_cache_dir
from huggingface_hub.utils import WeakFileLock
from support.commands import invoke
from support.gguf_models import sample
from support.mock_hub import MockHub, etag_of
from support.tiny import token_ids

import offload
from offload.storage import hub_cache, hub_client
from offload.storage.hub import HubOptions, Repository

SPLITS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
FILES = {"m-UD-Q4_K_M.gguf": b"4" * 400, SPLITS[0]: b"a" * 30, SPLITS[1]: b"b" * 800}
FILES |= {"mmproj-F16.gguf": b"p" * 50, "README.md": b"r" * 7}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "served" / "Q8_0").mkdir(parents=True)
    for name, data in FILES.items():
        (tmp_path / "served" / name).write_bytes(data)
    monkeypatch.setattr(hub_client, "FIRST_WAIT_SECONDS", 0.001)
    with closing(MockHub(tmp_path / "served", tmp_path / "cache")) as server:
        server.repositories["test/model2"] = server.folder
        server.install(monkeypatch)
        yield server


def download(*names, repository="test/model"):
    folder = Repository(repository, HubOptions())
    folder.download([folder.open(each) for each in names or FILES])


def listed(*arguments):
    found = json.loads(invoke("cache", *arguments, "--json").out)["downloads"]
    return {each["name"]: each["size"] for each in found}


def remove(*names):
    return invoke("cache", *(word for name in names for word in ("--remove", name)), "--json")


def scanned(hub):
    found = scan_cache_dir(hub.cache)
    assert not found.warnings
    return {each.repo_id: each.size_on_disk for each in found.repos}


@pytest.mark.parametrize("has_links", [True, False])
def test_one_quantization_goes_from_every_revision(hub, monkeypatch, has_links):
    monkeypatch.setattr(hub_cache, "are_symlinks_supported", lambda _: has_links)
    download()
    (hub.folder / SPLITS[0]).write_bytes(b"c" * 31)
    download()
    assert listed() == {
        "test/model": 1318,
        "test/model:Q8_0": 861,
        "test/model:UD-Q4_K_M": 400,
        "test/model/mmproj-F16.gguf": 50,
    }
    assert json.loads(remove("test/model:q8_0").out)["freed_bytes"] == 861
    assert listed()["test/model"] == 457
    assert not has_links or scanned(hub) == {"test/model": 457}
    download()
    assert listed()["test/model:Q8_0"] == 831


def test_content_that_another_file_has_stays(hub):
    (hub.folder / "renamed-Q5_0.gguf").write_bytes(FILES["m-UD-Q4_K_M.gguf"])
    download("renamed-Q5_0.gguf", "m-UD-Q4_K_M.gguf")
    assert json.loads(remove("test/model/m-UD-Q4_K_M.gguf").out)["freed_bytes"] == 0
    assert listed()["test/model:Q5_0"] == scanned(hub)["test/model"] == 400


def test_content_that_repositories_share_goes_with_its_last_user(hub):
    shared = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    name = "m-UD-Q4_K_M.gguf"
    for repository in hub.repositories:
        download(name, repository=repository)
    for blob in list(hub.cache.glob("models--*/blobs/*")):
        shared.publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="ab" * 32, cache_dir=hub.cache, expected_size=400
        )
    assert json.loads(remove("test/model").out)["freed_bytes"] == 0
    assert listed()["test/model2:UD-Q4_K_M"] == 400
    assert json.loads(remove("test/model2:UD-Q4_K_M").out)["freed_bytes"] == 400


def test_only_what_is_named_is_removed(hub, tmp_path):
    download()
    download(repository="test/model2")
    before = listed()
    for arguments in (
        ["--clear"],
        ["test/model", "--clear"],
        ["--clear", "--remove", "test/model"],
    ):
        invoke("cache", *arguments)
    for name in ("", "test", "test/", "test/*", "test/model:Q4_K_M", "test/model/..", "ollama:a"):
        assert remove("test/model2", name).status == 1
    assert listed() == before
    assert set(listed("test/model")) == {each for each in before if "model2" not in each}
    (own := tmp_path / "own.gguf").write_bytes(b"mine")
    (next(hub.cache.glob("models--test--model/snapshots/*")) / "own-Q2_K.gguf").symlink_to(own)
    assert remove("test/model:Q2_K").status == remove("test/model", "test/model:Q8_0").status == 0
    assert scanned(hub) == {"test/model2": before["test/model2"]}
    assert own.read_bytes() == b"mine"


def readable(folder):
    return {e.name: e.read_bytes() for e in folder.glob("snapshots/*/*") if e.is_file()}


def test_a_second_name_of_a_repository_goes_alone(hub):
    download()
    (alias := hub.cache / "models--test--renamed").symlink_to("models--test--model")
    before = readable(alias)
    for name in ("test/model", "test/model:Q8_0", "test/renamed:Q8_0"):
        assert "nothing was removed" in remove(name).err
    assert json.loads(remove("test/renamed").out)["freed_bytes"] == 0
    assert (readable(hub.cache / "models--test--model"), alias.is_symlink()) == (before, False)
    alias.symlink_to("models--test--model")
    assert json.loads(remove("test/model", "test/renamed").out)["freed_bytes"] == 1287
    assert not list(hub.cache.glob("models--*"))


def test_a_moved_repository_leaves_the_users_files_beside_it(hub, tmp_path):
    download()
    (folder := hub.cache / "models--test--model").rename(drive := tmp_path / "drive")
    folder.symlink_to(drive)
    (drive / "tuned.gguf").write_bytes(b"mine")
    assert json.loads(remove("test/model").out)["freed_bytes"] == 1287
    assert ((drive / "tuned.gguf").read_bytes(), listed()) == (b"mine", {})


def test_what_the_users_own_links_lead_to_stays(hub):
    download()
    file = next(hub.cache.glob("*/snapshots/*/m-UD-Q4_K_M.gguf"))
    (link := file.with_name("best.gguf")).symlink_to(file.name)
    assert "best.gguf links to" in remove("test/model:UD-Q4_K_M").err
    link.unlink()
    (link := hub.cache / "models--my--own" / "snapshots" / "1" / "m.bin").parent.mkdir(parents=True)
    link.symlink_to(file.resolve())
    assert "m.bin links to" in remove("test/model").err
    assert json.loads(remove("test/model:UD-Q4_K_M").out)["freed_bytes"] == 0
    remove("test/model:unfinished")
    assert link.read_bytes() == FILES[file.name]


def test_repositories_may_share_a_folder_of_blobs(hub, tmp_path):
    download(*SPLITS, "README.md")
    download("m-UD-Q4_K_M.gguf", "README.md", repository="test/model2")
    for blobs in list(hub.cache.glob("models--*/blobs")):
        shutil.copytree(blobs, tmp_path / "pool", dirs_exist_ok=True)
        shutil.rmtree(blobs)
        blobs.symlink_to(tmp_path / "pool")
    before = readable(other := hub.cache / "models--test--model2")
    assert listed()["test/model"] == 837
    assert json.loads(remove("test/model").out)["freed_bytes"] == 830
    assert (readable(other), len(before)) == (before, 2)


def test_a_model_that_was_loaded_by_its_name_is_in_use(hub, streaming):
    sample(hub.folder, "llama")
    model = offload.load("test/model:F32")
    gc.collect()
    assert "Another process" in remove("test/model:F32").err
    del model
    gc.collect()
    assert remove("test/model:F32").status == 0


def test_a_running_download_is_left_alone_and_a_stopped_one_can_go(hub):
    download(*SPLITS)
    fault = hub.fail("storage GET .*UD-Q4", cut_at=100, stalls=True)
    hub.fail("storage GET .*UD-Q4", status=403)

    def stalled():
        with suppress(offload.CheckpointError):
            download("m-UD-Q4_K_M.gguf")

    (thread := threading.Thread(target=stalled)).start()
    assert fault.has_struck.wait(20)
    for name in ("test/model", "test/model:unfinished"):
        assert "Another process" in remove(name).err
    assert remove("test/model:Q8_0").status == 0
    hub.closed.set()
    thread.join()
    gc.collect()
    etag = etag_of(".gguf", FILES["m-UD-Q4_K_M.gguf"])
    with WeakFileLock(hub.cache / ".locks" / "models--test--model" / f"{etag}.lock"):
        assert "Another process" in remove("test/model:unfinished").err
    assert json.loads(remove("test/model:unfinished").out)["freed_bytes"] == 100


def test_an_open_quantization_stays_and_a_loaded_model_keeps_running(hub, streaming):
    sample(hub.folder, "llama")
    download("llama-F32.gguf")
    opened = Repository("test/model", HubOptions())
    opened.open("llama-F32.gguf")
    assert "Another process" in remove("test/model:F32").err
    del opened
    model = offload.load(next(hub.cache.glob("*/snapshots/*/llama-F32.gguf")), dtype=torch.float32)
    assert remove("test/model").status == 0
    expected = offload.load(hub.folder / "llama-F32.gguf", dtype=torch.float32)(token_ids()).logits
    assert torch.equal(model(token_ids()).logits, expected)
