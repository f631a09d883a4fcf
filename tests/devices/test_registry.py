"""A kind of GPU is one class and one entry in the registry, and only `devices/` knows CUDA."""

import ast
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.commands import invoke, python
from support.standin.card import Card
from support.tiny import relative_error, token_ids

import offload
from offload.base.errors import NoGpuError
from offload.devices import registry
from offload.devices.interface import GpuKind
from offload.engine.runtime import open_runtimes
from offload.loading import hardware
from offload.machine.description import read_machine


class MadeUpKind(GpuKind):
    """It shares nothing with CUDA's kind. Its one card is the stand-in."""

    name, device_type = "Madeup", "standin"
    host_bytes = later_host_bytes = 0

    def __init__(self):
        self.problem = None
        self.states = [torch.arange(3)]

    def version(self):
        return "1.2"

    def count_cards(self):
        return 1

    def choose_index(self, asked):
        if self.problem:
            raise NoGpuError(self.problem)
        return 0

    def open(self, index):
        return Card(kind=self)

    def make_current(self, index):
        pass

    def total_bytes(self):
        return 0

    def peak_bytes(self):
        return None

    def random_state(self):
        return self.states

    def set_random_state(self, states):
        self.states = states

    def is_out_of_memory(self, error):
        return "MADEUP_FULL" in str(error)


@pytest.fixture
def made_up(monkeypatch, without_gpu):
    """It comes after CUDA, whose cards are hidden. The rates are not measured, to save time."""
    if torch.cuda.is_available():
        pytest.skip("the stand-in would replace CUDA as torch's accelerator, for good")
    rates = read_machine("rtx4090").rates
    monkeypatch.setattr(hardware, "probe", lambda *_: replace(rates, gpu=None))
    monkeypatch.setattr(hardware, "probe_gpu", lambda *_: rates.gpu)
    kind = MadeUpKind()
    with registry.registered(*registry.kinds(), kind):
        yield kind
        for runtime in open_runtimes():
            runtime.close()


def test_a_model_runs_on_a_new_kind(made_up, llama, reference, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path))
    model = offload.load(llama, device="standin:0", dtype=torch.float32)
    assert model.device.type == "standin"
    assert registry.gpu_of(model.device).kind is made_up
    assert relative_error(model(token_ids()).logits, reference(token_ids()).logits) < 1e-5
    assert offload.stats(model).gpu_kernel_bytes
    assert "Madeup 1.2" in (tmp_path / "self_test.json").read_text()


@pytest.mark.parametrize(
    "options", [{}, {"device": "standin"}, {"device": 0}, {"max_memory": {"standin:0": "1GB"}}]
)
def test_ways_to_ask_for_a_new_kind(made_up, llama, options):
    assert offload.plan(llama, **options).gpu == Card.name


def test_a_named_kind_is_not_replaced_by_another(made_up, llama):
    with pytest.raises(offload.OffloadError, match="The tests hide the GPU"):
        offload.plan(llama, device="cuda")
    with pytest.raises(offload.OffloadError, match="is cuda, and max_memory is for GPU standin:0"):
        offload.plan(llama, device="cuda", max_memory={"standin:0": "1GB"})


def test_messages_follow_from_the_registry(made_up, llama):
    with pytest.raises(offload.OffloadError, match="cpu, cuda, cuda:N, standin and standin:N"):
        offload.plan(llama, device="mps")
    made_up.host_bytes = 10**12
    plan = json.loads(invoke("plan", llama, "--ram", "20GB", "--json").out)
    assert "Madeup itself takes RAM" in plan["no_gpu_reason"]
    made_up.problem = "Its driver is too old."
    assert offload.plan(llama).no_gpu_reason == made_up.problem


def test_a_new_kind_names_its_own_out_of_memory_errors(made_up):
    assert registry.is_out_of_memory(RuntimeError("MADEUP_FULL"))
    assert registry.is_out_of_memory(RuntimeError("CUDA error: out of memory"))
    assert not registry.is_out_of_memory(RuntimeError("something else"))


def test_checkpoints_keep_the_random_state_of_each_kind(made_up, tmp_path):
    module = torch.nn.Linear(4, 4)
    checkpoints = offload.Checkpoints(tmp_path, module, offload.AdamW(module.parameters()))
    checkpoints.save(1)
    made_up.states = None
    checkpoints.resume()
    assert made_up.states[0].tolist() == [0, 1, 2]
    with registry.registered(*registry.kinds("cuda")):
        checkpoints.save(2)
    assert checkpoints.resume()["step"] == 2
    assert made_up.states == []


def test_the_help_lists_the_kinds_without_importing_torch():
    script = """
import sys, types
from offload.devices import registry
with registry.registered(*(types.SimpleNamespace(device_type=name) for name in "ab")):
    from offload.cli.flags import Device
print(Device.__metadata__[0].help, "torch" in sys.modules)
"""
    assert python("-c", script).out == "auto, cpu, a, a:N, b or b:N. False\n"
    assert registry.device_choices("or") == "auto, cpu, cuda or cuda:N"


def uses_of_cuda(source):
    """Returns the dotted names in the code, imported ones too, that only CUDA's module may use."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    pattern = r"torch\.(backends\.|version\.|_C\._)?(cuda|cudnn)|pynvml|offload\.devices\.cuda"
    return [name for name in names if re.match(pattern, name)]


@pytest.mark.parametrize(
    "source",
    ["torch.cuda.init()", "from torch import cuda", "torch.backends.cuda.x", "import pynvml"],
)
def test_a_use_of_cuda_is_noticed(source):
    assert uses_of_cuda(source)


def test_only_the_devices_folder_uses_cuda():
    package = Path(offload.__file__).parent
    others = [path for path in package.rglob("*.py") if path.parent != package / "devices"]
    assert others
    assert not {path: uses for path in others if (uses := uses_of_cuda(path.read_text()))}
