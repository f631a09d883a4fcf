"""Finding a card, with torch and NVML made to answer as they do on each kind of machine."""

import logging
import re
import sys
from unittest import mock

import pynvml
import pytest
import torch

import offload
from offload.base.errors import NoGpuError
from offload.devices import cuda, registry
from offload.devices.cuda import CUDA


@pytest.fixture
def machine(monkeypatch, without_gpu):
    def set_up(build="13.0", has_card=True, driver=True, bindings=True, cards=2, starts=True):
        failure = None if driver else pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        monkeypatch.setattr(cuda, "has_card", lambda: has_card)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts and cards > 0)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
        monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=failure))
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "470.1")
        if not bindings:
            monkeypatch.setitem(sys.modules, "pynvml", None)

    with registry.registered(CUDA):
        yield set_up


@pytest.mark.parametrize(
    ("state", "hint", "level"),
    [
        ({"build": None, "has_card": False}, "No NVIDIA card was found", logging.INFO),
        ({"build": None}, "Install a CUDA build of torch", logging.WARNING),
        ({"driver": False}, "nvidia-smi must work", logging.WARNING),
        ({"driver": False, "has_card": False}, "No NVIDIA card was found", logging.INFO),
        ({"bindings": False, "has_card": False, "cards": 0}, "No NVIDIA card", logging.INFO),
        ({"bindings": False}, "pip install nvidia-ml-py", logging.WARNING),
        ({"cards": 0}, "CUDA_VISIBLE_DEVICES", logging.INFO),
        ({"starts": False}, "470.1. Update the driver", logging.WARNING),
    ],
)
def test_without_a_gpu_it_says_why_once_or_refuses(machine, caplog, llama, state, hint, level):
    machine(**state)
    with caplog.at_level(logging.INFO, "offload"):
        assert [offload.load(llama).device.type for _ in range(2)] == ["cpu", "cpu"]
    assert [each.levelno for each in caplog.records if hint in each.message] == [level]
    if state.get("has_card") is False:
        assert not re.search("driver|install", caplog.text, re.IGNORECASE)
    for request in ({"gpu": "8GB"}, {"device": "cuda"}):
        with pytest.raises(offload.OffloadError, match=f"A GPU was asked for.*{hint}"):
            offload.load(llama, **request)


def test_a_forked_child_does_not_touch_cuda(machine, monkeypatch):
    machine()
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.raises(NoGpuError, match="spawn"):
        CUDA.choose_index(None)


def test_cards_are_numbered_as_cuda_sees_them(machine):
    machine(cards=2)
    assert [CUDA.choose_index(asked) for asked in (None, 0, 1)] == [0, 0, 1]
    with pytest.raises(NoGpuError, match="no cuda:2: CUDA sees 2"):
        CUDA.choose_index(2)


@pytest.mark.parametrize(
    ("vendor", "kind", "is_card"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x8086", "0x030000", False)],
)
def test_a_card_is_found_without_its_driver(tmp_path, vendor, kind, is_card):
    (device := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text(vendor + "\n")
    (device / "class").write_text(kind + "\n")
    assert cuda.has_card(tmp_path) is is_card


def test_cudnn_attention_is_off_only_while_a_model_runs():
    running, attention = cuda.without_cudnn_attention, torch.nn.attention
    with running():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
    with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION), running():
        assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "mps"}, r"not one of auto, cpu, cuda and cuda:N\."),
        ({"device": "cpu", "gpu": "1GB"}, "contradict"),
        ({"device": "cuda", "gpu": 0}, "contradict"),
        ({"gpu": "1GB", "max_memory": {0: "1GB"}}, "not both"),
        ({"max_memory": {0: "1GB", 1: "1GB"}}, "one GPU"),
        ({"device": "cuda:1", "max_memory": {0: "1GB"}}, "is for GPU 0"),
        ({"device": 1, "max_memory": {0: "1GB"}}, "is cuda:1, and"),
        ({"gpu": 0.5}, "not a size.*60%"),
        ({"gpu": "0.5"}, "not a size.*60%"),
    ],
)
def test_a_request_that_makes_no_sense(llama, options, cause):
    with pytest.raises(offload.OffloadError, match=cause):
        offload.load(llama, **options)
