"""What a command imports, and what it does meanwhile. Most of these need a new process."""

import json

import pytest
from huggingface_hub import constants
from support.commands import invoke, python

from offload.cli.starting import guess_weight_bytes

HEAVY = {
    *("torch._dynamo", "torch._inductor", "torch.onnx", "triton"),
    *("peft", "trl", "datasets", "bitsandbytes", "pandas", "pyarrow", "matplotlib"),
    *("fastapi", "uvicorn", "llguidance", "prometheus_client", "rich", "gguf"),
    *("transformers.trainer", "transformers.pipelines", "offload.serving.server"),
}
RUN_AND_LIST = """
import atexit, gc, json, sys
from offload.cli.main import main
def show():
    ours = [each for each in sys.meta_path if type(each).__module__.startswith("offload")]
    print(json.dumps([list(sys.modules), len(ours), gc.isenabled(), gc.get_freeze_count()]))
atexit.register(show)
main()
"""
USE_THE_COMPILER = """
import sys, torch
from offload.integrations.compiler_deferral import deferred_bytes, deferring_compiler
with deferring_compiler():
    from transformers import masking_utils
    torch.empty(2, device="meta") + 1
    assert deferred_bytes(uses_gpu=True) and "torch._dynamo.utils" not in sys.modules
    {use}
    assert not deferred_bytes(uses_gpu=True)
    from torch._dynamo import utils
    assert utils is sys.modules["torch._dynamo.utils"] is torch._dynamo.utils
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)).item() == 2
    assert utils.counters["stats"]["unique_graphs"] == 1  # So the module has not run twice.
"""
KEEP_ROOM = """
from offload.integrations.compiler_deferral import deferred_bytes, deferring_compiler
with deferring_compiler():
    from transformers import AutoModelForCausalLM, LlamaModel, Qwen3NextModel
    print(deferred_bytes(uses_gpu=False) > 0, deferred_bytes(uses_gpu=True) > 0)
    from transformers import Gemma3Model
    print(deferred_bytes(uses_gpu=False) > 0)
"""


@pytest.mark.slow
def test_room_is_kept_for_the_compiler_only_where_it_may_be_imported():
    outcome = python("-c", KEEP_ROOM)
    assert outcome.out.split() == ["False", "True", "True"], outcome.err


def test_memory_can_be_readied_before_torch_is_imported():
    code = """
import sys
from offload.cli import main
from offload.integrations import import_table
from offload.machine import prefault, system
prefault.start_prefaulting(2**21, system.system_memory().available, 0)
prefault.stop_prefaulting()
sys.exit("torch" in sys.modules)
"""
    assert python("-c", code) == (0, "", "")


@pytest.mark.slow
def test_run_imports_nothing_heavy_and_leaves_the_interpreter_as_it_was(llama):
    arguments = "run", llama, "Hello", "--dtype", "float32", "-n", 4, "--json"
    outcome = python("-c", RUN_AND_LIST, *arguments)
    assert outcome.status == 0, outcome.err
    reply, (modules, *state) = map(json.loads, outcome.out.splitlines())
    assert not HEAVY.intersection(modules)
    assert state == [0, True, 0]
    assert reply["token_ids"] == json.loads(invoke(*arguments).out)["token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        "torch._dynamo.reset()",
        "import torch._dynamo.utils",
        "from torch._dynamo import config",
        "from torch._dynamo.testing import same",
        "masking_utils.TransformGetItemToIndex()",
    ],
)
def test_the_deferred_compiler_is_imported_by_any_real_use(use):
    outcome = python("-c", USE_THE_COMPILER.format(use=use))
    assert outcome.status == 0, outcome.err


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("shards", 3),
        ("quants/m-Q4_0-00001-of-00002.gguf", 12),
        ("quants:q8_0", 16),
        ("quants", 0),
        ("org/repo", 32),
        ("org/absent", 0),
        ("absent", 0),
        ("", 0),
        ("a\0b", 0),
    ],
)
def test_the_size_of_the_weights_is_guessed_from_names(tmp_path, monkeypatch, model, expected):
    files = {
        "shards/a.safetensors": "1",
        "shards/b.safetensors": "12",
        "quants/m-Q4_0-00001-of-00002.gguf": "1234",
        "quants/m-Q4_0-00002-of-00002.gguf": "1234" * 2,
        "quants/m-Q8_0.gguf": "1234" * 4,
        "hub/models--org--repo/refs/main": "abc",
        "hub/models--org--repo/snapshots/abc/model.safetensors": "1234" * 8,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path if model else tmp_path / "empty")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    assert guess_weight_bytes(model) == expected
