import gc
import os
import signal
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from huggingface_hub import constants, snapshot_download
from support import pressure
from support.load import OtherPrograms
from support.mixtures import write_mixture
from support.profiles import write_profile
from support.tiny import write_tiny, write_tokenizer

from offload.base.errors import NoGpuError
from offload.base.notices import say_once
from offload.benchmarking.synthetic import write_synthetic
from offload.devices import registry
from offload.devices.cuda import CudaKind
from offload.machine.probes import cache, disturbance
from offload.memory.paging.pager import Pager

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["OFFLOAD_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # A process imports all models' own code from one folder, so the tests must share it.
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(scope="session", autouse=True)
def without_telemetry():
    """TRL reports each trainer to the Hub. This process has read the variable already, and those
    that the tests start have not."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    constants.HF_HUB_DISABLE_TELEMETRY = True


@pytest.fixture(scope="session", autouse=True)
def quiet_machine():
    """Whatever else runs, the first probe stands, so that the tests' plans agree."""
    with mock.patch.object(disturbance, "LoadMeter", OtherPrograms().meter):
        yield


@pytest.fixture
def others(monkeypatch, tmp_path):
    """An empty cache, and other programs whose `busy_cores` the test sets."""
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disturbance, "LoadMeter", (programs := OtherPrograms()).meter)
    monkeypatch.setattr(disturbance, "allowed_cpus", lambda: range(torch.get_num_threads()))
    monkeypatch.setattr(cache, "quiet_check", cache.QuietCheck())
    return programs


@pytest.fixture
def set_threads():
    """Sets torch's count of threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts its background jobs with Ctrl-C ignored, and several tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    """A load collects garbage, which would walk all of torch and transformers each time."""
    gc.freeze()
    yield
    gc.unfreeze()


class HiddenCuda(CudaKind):
    def choose_index(self, asked):
        raise NoGpuError("The tests hide the GPU.", is_expected=True)


@pytest.fixture(autouse=True)
def without_gpu(monkeypatch):
    """Tests run on the CPU unless they ask for `gpu`, whatever the machine has."""
    # Once a test has registered the stand-in, accelerate and PEFT would choose it.
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    say_once.cache_clear()
    with registry.registered(HiddenCuda()):
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A folder with a tiny Llama and a tokenizer. Tests must not change it."""
    folder = tmp_path_factory.mktemp("llama")
    write_tiny(folder, tie_word_embeddings=True, max_position_embeddings=1024)
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def reference(llama):
    model = transformers.LlamaForCausalLM.from_pretrained(llama, dtype=torch.float32)
    return model.requires_grad_(False)


@pytest.fixture(scope="session")
def medium(tmp_path_factory):
    """A Llama of 100 MB, which real budgets divide."""
    write_synthetic(folder := tmp_path_factory.mktemp("medium"), 100 * 10**6)
    return folder


@pytest.fixture(scope="session")
def profile(llama, tmp_path_factory):
    return write_profile(llama, tmp_path_factory.mktemp("profile") / "llama.profile")


@pytest.fixture
def streaming(monkeypatch):
    pressure.stream_weights(monkeypatch)


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """A folder with a tiny Qwen3-MoE of 24 experts, and the model as transformers loads it."""
    model_class = write_mixture(folder := tmp_path_factory.mktemp("mixture"), "qwen3_moe")
    write_tokenizer(folder)
    return folder, model_class.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@pytest.fixture
def slots(monkeypatch):
    return partial(pressure.hold_experts, monkeypatch)


@pytest.fixture(scope="session")
def from_hub():
    """Downloads a model and returns its name. Skips without the Hub, unless CI requires it."""

    def download(name):
        patterns = ["*.json", "*.txt", "*.model", "model.safetensors"]
        try:
            snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
        except Exception as error:
            if os.environ.get("OFFLOAD_TESTS_REQUIRE_HUB"):
                raise
            pytest.skip(f"{name} is out of reach: {type(error).__name__}")
        return name

    return download


@pytest.fixture
def page_room(monkeypatch):
    """Sets how many bytes of pages RAM holds at most. With none, all of them spill."""
    resize = Pager.resize

    def hold(length):
        monkeypatch.setattr(
            Pager, "resize", lambda pager, room, *rest: resize(pager, min(room, length), *rest)
        )

    return hold


@pytest.fixture
def small_kv_blocks(monkeypatch):
    pressure.shrink_kv_blocks(monkeypatch)


@pytest.fixture
def in_kv_blocks(monkeypatch, small_kv_blocks):
    return partial(pressure.send_to_kv_blocks, monkeypatch)
