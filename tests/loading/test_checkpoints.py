"""Checkpoints as people have them, good and bad, and saving new ones."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from support.tiny import relative_error, token_ids, write_tiny

import offload
from offload.engine import precision, saving
from offload.loading import skeleton

NAME = "model.layers.1.mlp.up_proj.weight"
SHARD = "model-00002-of-*.safetensors"


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "modèle n° 1")


@pytest.fixture
def sharded(reference, tmp_path):
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    return tmp_path


def assert_same(path, reference, **options):
    model = offload.load(path, dtype="float32", **options)
    assert relative_error(model(token_ids()).logits, reference(token_ids()).logits) < 1e-5
    return model


def edit_tensors(folder, changes):
    tensors = safetensors.torch.load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, folder / "model.safetensors")


def edit_config(folder, encoding="utf-8", **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(settings), encoding=encoding)


def test_shards_by_folder_or_by_any_file(sharded, reference, streaming):
    for path in (sharded, next(sharded.glob(SHARD)), sharded / "config.json"):
        assert_same(path, reference)


def test_home_accents_spaces_and_a_read_only_folder(folder, reference, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    folder.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    assert_same(f"~/{folder.name}", reference)
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())} == before


def test_without_direct_io(folder, reference, streaming, monkeypatch):
    monkeypatch.setenv("OFFLOAD_DIRECT_IO", "0")
    assert not offload.stats(assert_same(folder, reference)).direct_io


def test_a_pickled_checkpoint_with_a_tie_and_a_transposed_tensor(folder, reference, streaming):
    state = reference.state_dict()
    state[NAME] = state[NAME].t().contiguous().t()
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    model = assert_same(folder, reference)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(folder, reference, encoding):
    edit_config(folder, encoding, architectures=["LLaMAForCausalLM"])
    assert_same(folder, reference)


def test_keywords_of_from_pretrained(folder, reference):
    options = {"device_map": "auto", "max_memory": {"cpu": "1GiB"}, "low_cpu_mem_usage": True}
    model = assert_same(folder, reference, gpu=0, output_hidden_states=True, **options)
    assert offload.stats(model).budget_bytes == 2**30
    assert len(model(token_ids()).hidden_states) == 3
    base = offload.load(folder, model_class=transformers.AutoModel)
    assert type(base) is transformers.LlamaModel


def test_remote_code_runs_only_when_asked(folder, reference, tmp_path):
    (folder / "own.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_config(folder, model_type="own", architectures=["Own"], auto_map=classes)
    with pytest.raises(offload.CheckpointError, match="trust_remote_code"):
        offload.load(folder)
    assert not (tmp_path / "ran").exists()
    assert type(assert_same(folder, reference, trust_remote_code=True)).__name__ == "Own"


DAMAGE = {
    f"lacks {NAME}": lambda f: edit_tensors(f, {NAME: None}),
    "lacks model.norm.weight": lambda f: edit_tensors(f, {"model.norm.weight": None}),
    "lacks .*embed_tokens": lambda f: edit_tensors(f, {"model.embed_tokens.weight": None}),
    rf"{NAME} with the shape \[64, 96\]": lambda f: edit_tensors(f, {NAME: torch.ones(64, 96)}),
    "as torch.int8": lambda f: edit_tensors(f, {NAME: torch.ones(96, 64, dtype=torch.int8)}),
    "truncated": lambda f: os.truncate(f / "model.safetensors", 50_000),
    "git lfs pull": lambda f: (f / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "still downloading": lambda f: (f / "model.safetensors").rename(f / "model.safetensors.part"),
    "has no weights": lambda f: (f / "model.safetensors").unlink(),
    "architecture 'llama9'": lambda f: edit_config(f, model_type="llama9"),
    "quantized with hqq": lambda f: edit_config(f, quantization_config={"quant_method": "hqq"}),
    "not a usable config": lambda f: (f / "config.json").write_text("{"),
    "config.json is missing": lambda f: (f / "config.json").unlink(),
    "There is no folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("function", [offload.load, offload.plan])
def test_a_bad_checkpoint_gets_one_clear_error(folder, capfd, cause, function):
    DAMAGE[cause](folder)
    with pytest.raises(offload.CheckpointError, match=cause):
        function(folder)
    assert capfd.readouterr() == ("", "")


def test_large_missing_weights_are_not_made_up_first(folder, monkeypatch):
    monkeypatch.setattr(skeleton, "MOST_COMPUTED_BYTES", 0)
    edit_tensors(folder, {NAME: None})
    with pytest.raises(offload.CheckpointError, match=f"lacks {NAME}"):
        offload.load(folder)


def test_bad_shards(sharded):
    shard, index = next(sharded.glob(SHARD)), sharded / "model.safetensors.index.json"
    shard.unlink()
    with pytest.raises(offload.CheckpointError, match=f"{shard.name} is missing"):
        offload.load(sharded)
    index.write_text(index.read_text().replace(shard.name, "../elsewhere.safetensors"))
    with pytest.raises(offload.CheckpointError, match="not a file in the model's folder"):
        offload.load(sharded)
    index.unlink()
    with pytest.raises(offload.CheckpointError, match=r"but not model\.safetensors\.index\.json"):
        offload.load(sharded)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ram": "2 gigs"}, "not a size"),
        ({"ram": "1MB"}, "needs at least"),
        ({"rma": "2GB"}, "'rma' is not an option.*'ram'"),
        ({"dtype": "int8"}, "dtype=int8"),
        ({"gpu": "8GB"}, "A GPU was asked for"),
        ({"device_map": "cuda"}, "A GPU was asked for"),
        ({"device_map": {"lm_head": "disk"}}, "device_map"),
        ({"threads": 0}, "threads must be"),
        ({"ctx_size": 5000}, "more than the 1024"),
        ({"gguf_file": "a.gguf"}, "a.gguf is missing"),
    ],
)
def test_a_bad_argument(llama, options, cause):
    with pytest.raises(offload.OffloadError, match=cause):
        offload.load(llama, **options)


def test_a_prompt_longer_than_the_context(llama):
    with pytest.raises(offload.OffloadError, match="1025 tokens, and the context holds 1024"):
        offload.load(llama).generate(token_ids(1, 1025), max_new_tokens=1)


def test_saving_keeps_the_stored_bytes_unless_a_dtype_was_asked(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_ISA", "portable")  # which computes in float32
    monkeypatch.setattr(precision, "SLICE_BYTES", 1000)
    model, original = offload.load(llama), safetensors.torch.load_file(llama / "model.safetensors")
    model.save_pretrained(tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, original, rtol=0, atol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype is torch.bfloat16
    model.half().save_pretrained(tmp_path)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype is torch.float16


def test_saving_changes_in_shards_over_the_models_own_folder(folder, streaming):
    model = offload.load(folder, dtype=torch.float32)
    model.get_parameter(NAME).mul_(2)
    model.save_pretrained(folder, max_shard_size="100KB")
    assert not (folder / "model.safetensors").exists()
    assert_same(folder, model)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert relative_error(loaded(token_ids()).logits, model(token_ids()).logits) < 1e-5


def test_a_failed_save_leaves_the_folder_as_it_was(folder, llama, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(saving, "slices_of", full_disk)
    with pytest.raises(offload.OffloadError, match="No space left"):
        offload.load(llama).save_pretrained(folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("outer", [{}, {"eos_token_id": None}, {"eos_token_id": [5, 6]}])
def test_end_tokens_come_from_a_nested_text_config(outer, tmp_path):
    model_class = write_tiny(tmp_path, "gemma3", "ImageTextToText")
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("eos_token_id", None)
    config["text_config"]["eos_token_id"] = 9
    (tmp_path / "config.json").write_text(json.dumps(config | outer))
    found = offload.load(tmp_path).generation_config
    assert found.eos_token_id == (outer.get("eos_token_id") or 9)
    assert found == model_class.from_pretrained(tmp_path).generation_config
