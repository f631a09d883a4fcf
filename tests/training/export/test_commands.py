"""`export`, and `merge` to a GGUF. The references are PEFT's logits and the gguf package."""

import json
import re
import shlex
import stat

import gguf
import numpy
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.commands import invoke
from support.exports import adaptable, opened_case, random_lora, tensors_in, with_adapter_added
from support.finetuning import succeed
from support.gguf_models import rewrite, sample, tiny_model
from support.rotated import folded
from support.tiny import relative_error, token_ids, write_tokenizer
from support.training import FLOAT32

import offload
from offload.formats.encodings import QUANT_TYPES
from offload.training.export import model as exporting
from offload.training.export.writing import encoded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

Type = gguf.GGMLQuantizationType
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|user|>{% endfor %}assistant: "


def plain_copy(path):
    """Returns transformers' own model with the values of a GGUF."""
    loaded = offload.load(path, **FLOAT32)
    model = type(loaded)(loaded.config)
    model.load_state_dict({name: each + 0 for name, each in loaded.state_dict().items()})
    model.name_or_path = str(path)
    return model.eval()


def adapted(base, folder, modules=None, **settings):
    model = plain_copy(base)
    targets = (modules,) if modules else adaptable(model)
    return random_lora(model, folder, *targets, **settings)


def run(*arguments):
    outcome = invoke(*arguments, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def refusal(*arguments):
    outcome = invoke(*arguments)
    assert outcome.status == 1, outcome.err
    assert not arguments[-1].exists()
    return outcome.err


@torch.no_grad()
def error_of(path, reference, **options):
    model, ids = offload.load(path, **FLOAT32, **options), token_ids(1, 20)
    return relative_error(model(ids).logits, reference(ids).logits)


def keys_in(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (each.types, each.contents()) for key, each in fields.items()}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A quantized hybrid mixture, an adapter on all of its matrices, and PEFT's model."""
    folder = tmp_path_factory.mktemp("tuned")
    base = sample(folder, "qwen35moe", "Q4_K_M")
    settings = {"use_rslora": True, "rank_pattern": {"in_proj_z": 5}}
    return base, folder / "adapter", adapted(base, folder / "adapter", **settings)


@pytest.fixture(scope="module")
def on_queries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("on_queries")
    base = sample(folder, "llama", "Q4_K_M")
    return base, folder / "adapter", adapted(base, folder / "adapter", [".*q_proj"])


def test_a_merged_file_and_the_adapter_alone_are_pefts_model(tuned, tmp_path):
    (base, adapter, reference), merged, alone = tuned, tmp_path / "m.gguf", tmp_path / "a.gguf"
    report = run("merge", base, "--adapter", adapter, "--type", "f32", "-o", merged)
    assert (report["kept"], report["noise"]) == pytest.approx((1, 0), abs=1e-3)
    assert error_of(merged, reference) < 1e-4 < 0.1 < error_of(base, reference)
    run("export", adapter, "-o", alone)  # The adapter names its base.
    torch.testing.assert_close(with_adapter_added(base, alone), tensors_in(merged))


def test_offload_runs_and_merges_an_adapters_gguf(tuned, tmp_path):
    (base, adapter, reference), alone = tuned, tmp_path / "alone.gguf"
    run("export", adapter, "-o", alone)
    write_tokenizer(tmp_path)  # It is not the adapter's.
    assert error_of(base, reference, adapter=alone) < 1e-4
    assert len(offload.load_tokenizer(base, adapter=alone)) == 320
    run("merge", base, "--adapter", alone, "--type", "f32", "-o", merged := tmp_path / "m.gguf")
    assert error_of(merged, reference) < 1e-4
    assert "adapter's folder" in refusal("merge", base, "--adapter", alone, "-o", tmp_path / "dir")
    with pytest.raises(offload.OffloadError, match="offload merge"):
        offload.load(base, adapter=alone).save_pretrained(tmp_path / "saved")
    (rows := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "hi", "model": "own"}))
    answers = []
    for number, each in enumerate((adapter, alone)):
        flags = "--prompts", rows, "--max-tokens", 6, "--temperature", 0, "--dtype", "float32"
        run(
            "run", base, "--adapter", f"own={each}", *flags, "-o", out := tmp_path / f"{number}.txt"
        )
        answers.append(json.loads(out.read_text().splitlines()[0])["text"])
    assert answers[0] == answers[1]


def test_experts_whose_gate_and_up_were_adapted_apart(tuned, tmp_path):
    def with_another_a(tensors):
        values, kind = tensors["blk.1.ffn_up_exps.weight.lora_a"]
        tensors["blk.1.ffn_up_exps.weight.lora_a"] = -values, kind

    run("export", tuned[1], "-o", alone := tmp_path / "alone.gguf")
    apart, merged = rewrite(alone, tmp_path / "apart.gguf", with_another_a), tmp_path / "m.gguf"
    run("merge", tuned[0], "--adapter", apart, "--type", "f32", "-o", merged)
    torch.testing.assert_close(tensors_in(merged), with_adapter_added(tuned[0], apart))


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        (None, {"general.type": "model"}, "not that of a LoRA"),
        (None, {"general.architecture": "qwen2"}, "is for a qwen2 model"),
        (None, {"adapter.alora.invocation_tokens": [1]}, "invocation_tokens"),
        (lambda e: e.pop("blk.0.attn_q.weight.lora_b"), {}, "lora_a', for which"),
        (lambda e: e.update({"blk.0.attn_q.weight.lora_b": next(iter(e.values()))}), {}, "not fit"),
    ],
)
def test_a_gguf_that_is_no_adapter_for_this_base(change, keys, cause, on_queries, tmp_path):
    run("export", on_queries[1], "-o", alone := tmp_path / "alone.gguf")
    with pytest.raises(offload.CheckpointError, match=cause):
        offload.load(on_queries[0], adapter=rewrite(alone, tmp_path / "odd.gguf", change, keys))


def test_what_is_unchanged_is_copied_and_the_rest_gets_a_finer_type(on_queries, tmp_path):
    base, adapter, reference = on_queries
    run("merge", base, "--adapter", adapter, "-o", merged := tmp_path / "new" / "m.gguf")
    assert keys_in(merged) == keys_in(base)
    for ours, theirs in zip(*(gguf.GGUFReader(e).tensors for e in (merged, base)), strict=True):
        assert ours.name == theirs.name
        if "attn_q." in ours.name:
            assert (theirs.tensor_type, ours.tensor_type) == (Type.Q5_0, Type.Q8_0)
        else:
            assert ours.tensor_type == theirs.tensor_type
            assert ours.data.tobytes() == theirs.data.tobytes()
    assert error_of(merged, reference) < error_of(base, reference) / 10
    assert [each.name for each in merged.parent.iterdir()] == ["m.gguf"]


def test_it_says_when_rounding_undoes_the_training(tmp_path):
    def in_eight_bits(tensors):
        for name in (f"blk.{layer}.attn_q.weight" for layer in range(2)):
            values = numpy.random.default_rng(0).standard_normal((32, 32), numpy.float32)
            tensors[name] = gguf.quantize(values, Type.Q8_0), Type.Q8_0

    base = rewrite(sample(tmp_path, "llama"), tmp_path / "base.gguf", in_eight_bits)
    adapted(base, adapter := tmp_path / "adapter", [".*q_proj"], size=0.02)
    usual = run("merge", base, "--adapter", adapter, "-o", tmp_path / "usual.gguf")
    same = run("merge", base, "--adapter", adapter, "--type", "q8_0", "-o", tmp_path / "same.gguf")
    assert same["kept"] < 0.5 < 0.95 < usual["kept"]


@pytest.mark.parametrize("name", ["Q8_0", "Q5_K", "Q4_K"])
def test_the_gguf_package_decodes_each_quant_type(name):
    values = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))
    decoded = gguf.dequantize(encoded("x", values, QUANT_TYPES[name]).numpy(), Type[name])
    assert (torch.tensor(decoded) - values).norm() / values.norm() < 1.5 / 2 ** int(name[1]) + 0.002


def test_more_than_lora_is_merged_but_is_no_adapter(on_queries, tmp_path):
    base, adapter, out = on_queries[0], tmp_path / "adapter", tmp_path / "out.gguf"
    reference = adapted(base, adapter, [".*k_proj", ".*embed_tokens"], use_dora=True)
    assert "use_dora" in refusal("export", adapter, "-o", out)
    assert (
        run("merge", base, "--adapter", adapter, "--type", "f32", "-o", out)["changed_tensors"] == 3
    )
    assert error_of(out, reference) < 1e-4


def test_a_full_fine_tune_of_a_gguf(on_queries, tmp_path):
    base, data, folder = on_queries[0], tmp_path / "data.jsonl", tmp_path / "tuned"
    data.write_text("\n".join(json.dumps({"text": f"the other {n}"}) for n in range(30)))
    run("finetune", base, "--data", data, "--steps", 2, "--lr", 0.01, "-o", folder)
    out = tmp_path / "out.gguf"
    assert "--like" in refusal("export", folder, "-o", out)
    run("export", folder, "--base", base, "--type", "f32", "-o", out)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert error_of(out, reference) < 1e-4 < 0.05 < error_of(base, reference)
    other = sample(tmp_path, "llama_fused")
    assert "config" in refusal("export", folder, "--base", other, "-o", tmp_path / "wrong.gguf")


@pytest.mark.parametrize("method", ["full", "lora"])
def test_finetune_ends_with_the_command_that_exports_its_result(method, tmp_path):
    (data := tmp_path / "data.txt").write_text("the other")
    flags = "--data", data, "--steps", 1, "--method", method, "-o", tmp_path / "it's tuned"
    said = succeed("finetune", sample(tmp_path, "qwen3moe", "Q4_K_M"), *flags).err
    run(*shlex.split(re.search("offload (export .*)", said)[1]))
    assert gguf.GGUFReader(tmp_path / "it's tuned.gguf").tensors


def test_a_safetensors_base_takes_only_the_layout_of_a_gguf(tmp_path):
    like, base, adapter = sample(tmp_path, "qwen3moe", "Q4_K_M"), tmp_path / "b", tmp_path / "a"
    (model := tiny_model("qwen3moe")).save_pretrained(base)
    offload.load_tokenizer(like).save_pretrained(base)
    reference, out = random_lora(model, adapter, *adaptable(model)), tmp_path / "out.gguf"
    merge = ("merge", base, "--adapter", adapter, "--type", "f32")
    assert "convert_hf_to_gguf.py" in refusal(*merge, "-o", out)
    run(*merge, "--like", like, "-o", out)
    assert error_of(out, reference) < 1e-4
    run("export", adapter, "--base", base, "-o", alone := tmp_path / "alone.gguf")
    exact = sample(tmp_path, "qwen3moe")
    torch.testing.assert_close(with_adapter_added(exact, alone), tensors_in(out))
    write_tokenizer(base)
    assert "The model's token" in refusal(*merge, "--like", like, "-o", tmp_path / "other.gguf")


def test_factors_that_peft_drops_on_loading_are_applied(tmp_path):
    base = opened_case(tmp_path, "laguna")
    reference = adapted(base, adapter := tmp_path / "adapter", [".*shared_experts.up_proj"])
    assert error_of(base, reference, adapter=adapter) < 1e-4 < 0.01 < error_of(base, reference)


def test_a_rotated_base(tmp_path):
    base = folded(tmp_path, "qwen35")
    reference = adapted(base, adapter := tmp_path / "adapter")
    run("merge", base, "--adapter", adapter, "-o", merged := tmp_path / "merged.gguf")
    assert error_of(merged, reference) < 1e-4


def test_a_changed_tensor_takes_in_its_scale(tmp_path):
    def with_scales(tensors):
        for stem in ("blk.0.attn_q", "blk.0.attn_v"):
            tensors[f"{stem}.scale"] = numpy.array([0.5], numpy.float32), Type.F32

    base = rewrite(sample(tmp_path, "llama", "Q4_K_M"), tmp_path / "base.gguf", with_scales)
    reference = adapted(base, adapter := tmp_path / "adapter", [".*q_proj"])
    run("merge", base, "--adapter", adapter, "--type", "f32", "-o", merged := tmp_path / "m.gguf")
    assert [each for each in tensors_in(merged) if "scale" in each] == ["blk.0.attn_v.scale"]
    assert error_of(merged, reference) < 1e-4


def test_splits_become_one_file(on_queries, tmp_path):
    base, adapter, _ = on_queries
    rewrite(base, tmp_path / "in.gguf", split_max_tensors=8)
    for source, name in ((base, "whole"), (next(tmp_path.glob("in-00001*")), "joined")):
        run("merge", source, "--adapter", adapter, "-o", tmp_path / f"{name}.gguf")
    assert (tmp_path / "joined.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_a_chat_template_is_merged_with_its_end_token_but_is_no_adapter(on_queries, tmp_path):
    base, adapter, out = on_queries[0], tmp_path / "adapter", tmp_path / "out.gguf"
    adapted(base, adapter, [".*q_proj"])
    tokenizer = offload.load_tokenizer(base)
    tokenizer.save_pretrained(adapter)
    run("export", adapter, "-o", tmp_path / "alone.gguf")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(adapter)
    assert "its own chat template" in refusal("export", adapter, "-o", out)
    run("merge", base, "--adapter", adapter, "-o", out)
    keys = keys_in(out)
    assert keys["tokenizer.chat_template"][1] == TEMPLATE
    assert keys["tokenizer.ggml.eot_token_id"][1] == tokenizer.convert_tokens_to_ids("<|user|>")


def test_an_added_token_is_never_dropped(on_queries, tmp_path):
    base, adapter, out = on_queries[0], tmp_path / "adapter", tmp_path / "out.gguf"
    adapted(base, adapter, [".*q_proj"])
    tokenizer = offload.load_tokenizer(base)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(adapter)
    assert "<tool>" in refusal("merge", base, "--adapter", adapter, "-o", out)
    assert "convert_hf_to_gguf.py" in refusal("export", adapter, "-o", out)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_overrides_that_change_the_answers_are_refused(is_gguf, on_queries, tmp_path):
    base = on_queries[0] if is_gguf else tmp_path / "base"
    tiny_model("llama").save_pretrained(tmp_path / "base")
    for name, value in (("rms_norm_eps", 0.5), ("pad_token_id", 3)):
        random_lora(offload.load(base, **{name: value}), tmp_path / name, [".*q_proj"])
    out = tmp_path / "out.gguf"
    assert "rms_norm_eps=0.5" in refusal("export", tmp_path / "rms_norm_eps", "-o", out)
    run("export", tmp_path / "pad_token_id", "-o", out)


def test_what_llama_cpp_would_ignore_or_lacks_is_named(tmp_path):
    latent, out = sample(tmp_path, "deepseek_v3"), tmp_path / "out.gguf"
    adapted(latent, adapter := tmp_path / "latent", [".*(q_a|kv_b)_proj", ".*down_proj"])
    error = refusal("export", adapter, "-o", out)
    assert set(re.findall(r"\w+_proj", error)) == {"q_a_proj", "kv_b_proj"}
    factors = load_file(path := adapter / "adapter_model.safetensors")
    untrained = {k: v * ("down_proj" in k or "lora_A" in k) for k, v in factors.items()}
    save_file(untrained, path)
    run("export", adapter, "-o", alone := tmp_path / "alone.gguf")
    assert all("ffn_down" in each for each in tensors_in(alone))
    tied = sample(tmp_path, "qwen3")
    adapted(tied, adapter := tmp_path / "tied", ["lm_head"])
    for command in (("export", adapter), ("merge", tied, "--adapter", adapter)):
        assert "lm_head.weight, which is tied" in refusal(*command, "-o", out)
    adapted(tied, adapter := tmp_path / "embeddings", [".*embed_tokens"])
    assert "one tensor for lm_head" in refusal("merge", tied, "--adapter", adapter, "-o", out)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--type", "iq1_s"), "llama-quantize"),
        (("--dtype", "bfloat16"), "takes --type"),
        (("--like", "other.gguf"), "leave out --like"),
        (("--ram", "20MB"), "Exporting needs at least"),
    ],
)
def test_bad_flags(flags, cause, on_queries, tmp_path):
    base, adapter, _ = on_queries
    assert cause in refusal("merge", base, "--adapter", adapter, *flags, "-o", tmp_path / "m.gguf")


def test_nothing_is_written_over_or_left_half_done(on_queries, tmp_path, monkeypatch):
    base, adapter, _ = on_queries
    before = base.read_bytes()
    for command in (("merge", base, "--adapter", adapter), ("export", adapter)):
        assert "exists" in invoke(*command, "-o", base).err
    assert base.read_bytes() == before

    def fail(extent):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(exporting, "_copied", fail)
    assert "No space" in refusal("merge", base, "--adapter", adapter, "-o", tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


def test_a_file_that_appears_meanwhile_is_kept(on_queries, tmp_path, monkeypatch):
    out, copied = tmp_path / "m.gguf", exporting._copied

    def copy_while_another_writes(extent):
        out.write_text("another run's")
        return copied(extent)

    monkeypatch.setattr(exporting, "_copied", copy_while_another_writes)
    assert "meanwhile" in invoke("merge", on_queries[0], "--adapter", on_queries[1], "-o", out).err
    assert out.read_text() == "another run's"


def test_what_is_made_from_a_private_adapter_is_private(on_queries, tmp_path):
    base, adapter, _ = on_queries
    (adapter / "adapter_model.safetensors").chmod(0o600)
    for command in (("merge", base, "--adapter", adapter), ("export", adapter)):
        run(*command, "-o", out := tmp_path / f"{command[0]}.gguf")
        assert stat.S_IMODE(out.stat().st_mode) == 0o600
