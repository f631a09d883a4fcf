"""`--prompt-cache` and `--prefill`, through the commands."""

import json
import shutil

import pytest
from support.commands import invoke
from support.decoding import write_decoder
from support.loras import write_lora
from support.servers import serving
from support.tiny import write_tokenizer
from support.vision import write_samples

SYSTEM = "Answer as a lighthouse keeper would, in few words and with no hurry."


@pytest.fixture
def model(tmp_path):
    write_decoder(folder := tmp_path / "model", "qwen3_moe")
    write_tokenizer(folder)
    return folder


def test_entries_follow_the_models_content_and_settings(model, tmp_path):
    def run(folder, *flags):
        flags = "--json", "-n", 4, "--temp", 0, "--prompt-cache", tmp_path / "cache", *flags
        outcome = invoke("run", folder, SYSTEM, "--dtype", "float32", *flags)
        assert outcome.status == 0, outcome.err
        reply = json.loads(outcome.out)
        return reply["cached_tokens"], reply["token_ids"]

    reused, cold = run(model)
    copy = shutil.copytree(model, tmp_path / "copy")
    warm = run(copy, "--threads", 1)
    assert (reused, warm[1]) == (0, cold)
    assert warm[0] > len(SYSTEM)
    for flags in (("--dtype", "bfloat16"), ("--kv-cache", "int8"), ("--quantize", "q8_0")):
        assert [bool(run(model, *flags)[0]) for _ in range(2)] == [False, True], flags
    config = json.loads((copy / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (copy / "config.json").write_text(json.dumps(config))
    assert run(copy)[0] == 0
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    assert run(model)[0] == 0


def test_sparse_keys_reach_no_other_sparsity(llama, profile, tmp_path):
    def cached(sparsity):
        flags = "--profile", profile, "--sparsity", sparsity, "--prompt-cache", tmp_path
        return json.loads(invoke("run", llama, SYSTEM, "--json", "-n", 2, *flags).out)[
            "cached_tokens"
        ]

    assert [bool(cached(each)) for each in (0.5, 0.25, 0.5)] == [False, False, True]


def test_a_changed_adapter_outdates_its_own_entries_and_no_others(llama, tmp_path):
    def are_cached(*adapters, model=None):
        (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": SYSTEM, "model": model}))
        flags = [word for each in adapters for word in ("--adapter", each)]
        outcome = invoke("run", llama, "--prefill", rows, "--prompt-cache", tmp_path, *flags)
        assert outcome.status == 0, outcome.err
        return "and 0 more cached" not in outcome.err

    def of_each():
        named = f"a={tmp_path}/a", f"b={tmp_path}/b"
        return [
            *(are_cached(*named, model=e) for e in (None, "a", "b")),
            are_cached(tmp_path / "b"),
        ]

    for seed, name in enumerate("ab"):
        write_lora(llama, tmp_path / name, seed)
    assert not are_cached()
    assert of_each() == [True, False, False, False]
    assert are_cached(tmp_path / "b")
    write_lora(llama, tmp_path / "b", 2)
    assert of_each() == [True, True, False, False]


def test_a_server_starts_from_what_run_has_prefilled(tmp_path):
    model = write_samples(tmp_path, "qwen3_vl")  # Both must load the projector beside it.
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Hi"}]
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}))
    flags = "--prompt-cache", tmp_path / "cache"
    assert "Read 1 prompts" in invoke("run", model, "--prefill", rows, *flags).err
    with serving(model, *flags) as server:
        own, salted = (
            server.chat(messages=messages, max_tokens=2, extra_body=each).usage
            for each in ({}, {"cache_salt": "apart"})
        )
    assert own.prompt_tokens_details.cached_tokens == own.prompt_tokens - 1
    assert salted.prompt_tokens_details.cached_tokens == 0


def test_bad_flags_are_refused(model, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hi"}\n{"messages": 3}\n')
    cache = "--prompt-cache", tmp_path / "cache"
    for flags, message in (
        (("run", "Hi", "--prompt-cache", rows), "cannot hold a prompt cache"),
        (("run", "Hi", "--prompt-cache-size", "1GB"), "needs --prompt-cache"),
        (("run", "--prefill", rows), "with --prompt-cache DIR"),
        (("run", "--prefill", tmp_path / "none", *cache), "is not a file"),
        (("run", "--prefill", rows, *cache), "line 2"),
        (("serve", "--prefix-cache", 0, *cache), "above 0"),
    ):
        outcome = invoke(flags[0], model, *flags[1:])
        assert outcome.status, flags
        assert message in outcome.err
