"""`offload plan` on a repository of several quantizations, and under several budgets."""

import json
import random
from contextlib import closing

import pytest
from support.commands import invoke
from support.gguf_models import rewrite, sample
from support.mock_hub import MockHub
from support.vision import write_samples

import offload
from offload.config import Options
from offload.loading.comparing import outlook_for
from offload.loading.inspection import inspect_model
from offload.loading.planning import Purpose, plan_load
from offload.machine.description import read_machine
from offload.storage import hub_client
from offload.storage.gguf_names import model_sizes, suffix_of, tagged

Q4, F32, FORK = "test/model:UD-Q4_K_XL", "test/model:F32", "test/model:IQ4_KSS"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has a split model in a folder, a whole one, one in a fork's type, and companions."""
    (served := tmp_path / "served" / "UD-Q4_K_XL").mkdir(parents=True)
    small = sample(tmp_path, "qwen3moe", "Q4_K_M")
    rewrite(small, served / "m-UD-Q4_K_XL.gguf", split_max_tensors=12, small_first_shard=True)
    sample(tmp_path, "qwen3moe").rename(served.parent / "m-F32.gguf")
    data = bytearray(small.read_bytes())
    data[data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8] = 146
    (served.parent / "m-IQ4_KSS.gguf").write_bytes(data)
    for name in ("mmproj-F16.gguf", "imatrix_unsloth.gguf", "mtp-m-Q8_0.gguf"):
        (served.parent / name).write_bytes(name.encode())
    monkeypatch.setattr(hub_client, "FIRST_WAIT_SECONDS", 0.001)
    with closing(MockHub(served.parent, tmp_path / "cache")) as server:
        server.install(monkeypatch)
        yield server


def planned(*arguments):
    outcome = invoke("plan", *arguments, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_every_quantization_is_planned_as_it_would_be_alone(hub):
    machine = "--machine", "rtx3090"
    rows = planned("test/model", *machine, "--ram", "16GB,32GB")["candidates"]
    assert not list(hub.cache.glob("models--*/blobs/*"))
    # Each header is fetched once, and nothing is asked about the files that are no models.
    fetched = [each.line for each in hub.requests if each.line.startswith("storage GET")]
    assert len(fetched) == len(set(fetched)) == len(list(hub.folder.glob("*/*"))) + 2
    assert [(e["ram"], e["model"]) for e in rows if e["error"]] == [("16GB", FORK), ("32GB", FORK)]
    assert "ggml type 146" in rows[2]["error"]
    for group in rows[:2], rows[3:5]:
        assert {each["model"] for each in group} == {Q4, F32}
        assert group[0]["plan"]["tokens_per_second"] >= 0.99 * group[1]["plan"]["tokens_per_second"]
    for row in rows[:2]:
        alone = planned(row["model"], *machine, "--ram", "16GB")
        for key in ("weight_bytes", "formats", "vram_bytes", "tokens_per_second", "budget_bytes"):
            assert row["plan"][key] == alone[key]
    sizes = {each["model"]: each["file_bytes"] for each in rows}
    assert sizes[Q4] == sum(each.stat().st_size for each in hub.folder.glob("*/*"))


def test_the_table_names_what_does_not_fit_and_what_is_refused(hub):
    hub.fail("storage GET .*m-F32", times=99, status=503)
    out = invoke("plan", "test/model", "--machine", "laptop-8gb", "--ram", "1MB,64GB").out
    short, ample, refused = out.split("\n\n")[1:4]
    assert "needs at least" in short
    assert f"The largest that needs no reads: {Q4}" in ample
    assert "ggml type 146" in refused
    assert "answered 503" in refused
    assert "mmproj" not in out


def test_one_model_is_compared_under_each_pair_of_budgets(medium):
    arguments = medium, "--machine", "rtx3090", "--ram", "1MB,16GB", "--gpu", "0,8GB"
    rows = planned(*arguments)["candidates"]
    assert [bool(each["error"]) for each in rows] == [True, True, False, False]
    for row in rows[2:]:
        alone = planned(medium, "--machine", "rtx3090", "--ram", "16GB", "--gpu", row["gpu"])
        for key in ("gpu", "vram_bytes", "resident_bytes", "tokens_per_second", "prompt_seconds"):
            assert row["plan"][key] == alone[key]
    assert "RAM 16 GB, VRAM 8 GB" in invoke("plan", *arguments).out


def test_a_long_prompt_counts_its_attention_and_must_fit_the_context(tmp_path):
    path = sample(tmp_path, "llama")
    long = rewrite(path, tmp_path / "long.gguf", keys={"llama.context_length": 8192})
    short = rewrite(path, tmp_path / "short.gguf", keys={"llama.context_length": 4096})
    assert planned(short, "--machine", "laptop-8gb")["prompt_seconds"] is None
    plan = planned(long, "--machine", "laptop-8gb", "--gpu", 0)
    # Two products of two operations each, over half of all pairs of tokens.
    config = offload.load(long).config
    flops = 2 * 8000**2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    assert 1 < plan["prompt_seconds"] * read_machine("laptop-8gb").rates.flops / flops < 20


def test_a_projector_counts_if_it_is_asked_for(tmp_path):
    path = write_samples(tmp_path, "gemma3").rename(tmp_path / "gemma3-F32.gguf")
    rewrite(path, tmp_path / "gemma3-F16.gguf")
    alone = planned(path, "--mmproj", "auto")["weight_bytes"]
    assert alone > planned(path)["weight_bytes"]
    rows = planned(tmp_path, "--mmproj", "auto")["candidates"]
    assert [each["plan"]["weight_bytes"] for each in rows] == [alone, alone]


def test_it_fails_if_nothing_can_be_planned(hub):
    outcome = invoke("plan", hub.folder, "--ram", "1MB")
    assert outcome.status == 1
    assert "needs at least" in outcome.err


@pytest.mark.parametrize(
    "arguments", [("--ram", "1,5GB"), ("--ram", "1GB,"), ("--gpu", "0,1GB", "--train")]
)
def test_bad_budgets_are_refused_before_the_hub_is_asked(hub, arguments):
    assert invoke("plan", "test/model", *arguments).status == 1
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "machine"),
    [("medium", "laptop-8gb"), ("mixture", "laptop-8gb"), ("medium", "rtx3090")],
)
def test_the_budget_that_ends_the_reads_does_so_and_is_the_least(name, machine, request):
    path, options = request.getfixturevalue(name), {"ctx_size": 64, "gpu": 0}
    path = path[0] if name == "mixture" else path
    if machine == "rtx3090":
        options["gpu"] = offload.plan(path, machine=machine, ctx_size=64).least_gpu_budget_bytes
    inspection = inspect_model(path, Options(**options), read_machine(machine))
    enough = outlook_for(plan_load(inspection, Purpose.SHOW)).enough_budget_bytes

    def reads(ram):
        plan = offload.plan(path, machine=machine, ram=ram, **options)
        return plan.streamed_bytes + plan.expert_drive_bytes

    least = offload.plan(path, machine=machine, **options).least_budget_bytes
    assert not reads(enough)
    assert 0.97 * enough < least or reads(int(0.97 * enough))


def test_a_listed_name_opens_the_file_that_it_stands_for():
    draw = random.Random(0)
    kinds = ["Q4_K_M", "UD-Q4_K_M", "Q4_K", "q4_k_m-imat", "IQ4_XS", "BF16", "F16", "best", "Q8_0"]
    for _ in range(300):
        files = [
            draw.choice(["", f"{kind}/"])
            + f"{draw.choice(['a', 'Qwen3-8B', 'b-F16'])}{draw.choice('-._')}{kind}"
            + f"{draw.choice(['', '-00001-of-00002'])}.gguf"
            for kind in draw.choices(kinds, k=6)
        ]
        models = model_sizes(dict.fromkeys(files, 1))
        suffixes = {each: suffix_of(each, models) for each in models}
        assert len({each.lower() for each in suffixes.values()}) == len(models)
        for name, suffix in suffixes.items():
            assert suffix == f"/{name}" or tagged(suffix[1:], models) == name
