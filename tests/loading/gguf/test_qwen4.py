"""Qwen4 from the files that llama.cpp's converter wrote, and its table of n-grams."""

import os

import gguf
import pytest
import torch
import transformers
from support.gguf_models import dequantize, rewrite, sample
from support.qwen4 import tiny_qwen4
from support.tiny import relative_error, token_ids
from support.versions import require_type

import offload
from offload.base.sizes import MB, round_up
from offload.machine.system import process_bytes

FLOAT32, TABLE = {"dtype": torch.float32}, "per_layer_token_embd.weight"
RATIOS = "qwen4exp.attention.compress_ratios"
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "eos_token_id": 2}


@pytest.fixture(autouse=True)
def needs_qwen4():
    require_type("qwen4_exp_text")


def ids():
    """They outrun the indexer's budget, and hold the token at which n-grams start afresh."""
    tokens = token_ids(1, 40)
    tokens[0, 17] = 4
    return tokens


def logits(name, **options):
    return offload.load(name, **FLOAT32, **options)(ids()).logits


def test_it_opens_alone_and_gives_transformers_answers(tmp_path, streaming, caplog):
    reference, model = tiny_qwen4(), offload.load(sample(tmp_path, "qwen4exp"), **FLOAT32)
    assert relative_error(model(ids()).logits, reference(ids()).logits) < 2e-5
    assert torch.equal(model.generate(ids(), **GREEDY), reference.generate(ids(), **GREEDY))
    for key, expected in reference.state_dict().items():
        torch.testing.assert_close(model.state_dict()[key] + 0, expected, msg=key)
    assert offload.stats(model).experts
    assert not [each for each in caplog.records if each.name == "offload"]


@pytest.mark.slow
def test_quantized_weights_stay_packed(tmp_path):
    def quantize(tensors):
        for name, (data, _) in tensors.items():
            if data.ndim > 1 and data.shape[-1] % 32 == 0 and "gate_inp" not in name:
                kind = gguf.GGMLQuantizationType.Q8_0
                tensors[name] = gguf.quantize(data, kind), kind

    packed = rewrite(sample(tmp_path, "qwen4exp"), tmp_path / "packed.gguf", quantize)
    expanded = rewrite(packed, tmp_path / "expanded.gguf", dequantize)
    assert relative_error(logits(packed), logits(expanded)) < 2e-5
    assert offload.plan(packed).weight_bytes < 0.35 * offload.plan(expanded).weight_bytes


@pytest.mark.parametrize("model_type", ["qwen4_exp_text", "qwen4_moe_text"])
def test_a_config_supplies_the_ratio_that_the_converter_lost(model_type, tmp_path):
    reference = tiny_qwen4(model_type)
    path = rewrite(sample(tmp_path, "qwen4exp"), tmp_path / "lost.gguf", keys={RATIOS: [0, 0, 0]})
    with pytest.raises(offload.CheckpointError, match=f"only zeros in {RATIOS}.*--config"):
        offload.plan(path)
    assert relative_error(logits(path, config=reference.config), reference(ids()).logits) < 2e-5


@pytest.mark.parametrize(
    ("setting", "key"),
    [("indexer_budget", "indexer.top_k"), ("indexer_compress_ratio", "compress_ratios")],
)
def test_a_config_that_disagrees_is_refused(setting, key, tmp_path):
    config = tiny_qwen4().config
    setattr(config, setting, 4)
    with pytest.raises(offload.CheckpointError, match=f"{key} = .*the config has {setting} = 4"):
        offload.plan(sample(tmp_path, "qwen4exp"), config=config)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (RATIOS, [0, 4, 2], "cannot follow its attention.compress_ratios"),
        ("qwen4exp.ple.layers", [0, 1], "cannot follow its ple.layers"),
        ("qwen4exp.ple.head_offsets", [0, 53, 112, 250], f"need 317 rows of {TABLE}"),
        ("qwen4exp.ple.head_vocab_sizes", [53, 59], "cannot follow its ple.head_vocab_sizes"),
        ("qwen4exp.hyper_connection.single_pass", True, "cannot follow its hyper_connection"),
    ],
)
def test_what_transformers_cannot_follow_is_refused(key, value, cause, tmp_path):
    path = rewrite(sample(tmp_path, "qwen4exp"), tmp_path / "other.gguf", keys={key: value})
    with pytest.raises(offload.CheckpointError, match=cause):
        offload.plan(path)


def test_a_file_with_only_the_predicting_layer_is_refused(tmp_path):
    def keep_the_last(tensors):
        for name in [each for each in tensors if each.startswith(("blk.0.", "blk.1."))]:
            del tensors[name]

    path = rewrite(sample(tmp_path, "qwen4exp"), tmp_path / "mtp-qwen4.gguf", keep_the_last)
    with pytest.raises(offload.CheckpointError, match="only the layers that predict"):
        offload.plan(path)


def test_a_transformers_that_lacks_the_architecture_is_named(tmp_path, monkeypatch):
    kind = type(transformers.CONFIG_MAPPING)
    has = kind.__contains__
    monkeypatch.setattr(
        kind, "__contains__", lambda own, name: "qwen4" not in name and has(own, name)
    )
    with pytest.raises(offload.CheckpointError, match=r"qwen4_exp_text.*upgrade transformers"):
        offload.plan(sample(tmp_path, "qwen4exp"))


def test_a_table_in_a_file_of_its_own(tmp_path):
    expected, model = tiny_qwen4()(ids()).logits, sample(tmp_path, "no-ple-qwen4exp")
    with pytest.raises(
        offload.CheckpointError, match=f"lacks its table {TABLE}.* the model as ple-qwen4exp-F32"
    ):
        offload.plan(model)
    table = sample(tmp_path, "ple-qwen4exp")
    assert relative_error(logits(tmp_path), expected) < 2e-5
    with pytest.raises(offload.CheckpointError, match="only a model's table"):
        offload.plan(table)

    table = table.rename(tmp_path / "ple-Q8_0.gguf")
    assert offload.plan(model).weight_bytes
    rewrite(table, tmp_path / "ple-other.gguf", keys={"general.name": "Another"})
    with pytest.raises(offload.CheckpointError, match=r"of ple-Q8_0\.gguf, ple-other\.gguf"):
        offload.plan(model)
    table.unlink()
    with pytest.raises(offload.CheckpointError, match=r"ple-other\.gguf is not the table"):
        offload.plan(model)


def with_a_large_table(folder, rows):
    """Returns a model whose table has this many rows. Its heads' own are the first and the last,
    and the file has a hole between them."""
    whole, gap = gguf.GGUFReader(sample(folder, "qwen4exp")), rows - 256
    values = next(each.data for each in whole.tensors if each.name == TABLE)
    writer = gguf.GGUFWriter(table := folder / "ple-large.gguf", "qwen4exp")
    writer.add_tensor_info(TABLE, (rows, 32), values.dtype, rows * values[0].nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with table.open("r+b") as file:
        file.seek(round_up(table.stat().st_size, 32))
        file.write(values[:112].tobytes())
        file.seek(gap * values[0].nbytes, os.SEEK_CUR)
        file.write(values[112:].tobytes())
    keys = {"qwen4exp.ple.head_offsets": [0, 53, gap + 112, gap + 173]}
    return rewrite(sample(folder, "no-ple-qwen4exp"), folder / "no-ple-large.gguf", keys=keys)


def test_a_table_of_40_gb_is_read_by_row_and_never_loaded(tmp_path):
    path, expected = with_a_large_table(tmp_path, 320_000_000), tiny_qwen4()(ids()).logits
    before = process_bytes()
    model = offload.load(path, **FLOAT32, ram=before + 2000 * MB)
    assert relative_error(model(ids()).logits, expected) < 2e-5
    assert offload.stats(model).weight_bytes > 40_000 * MB
    assert process_bytes() - before < 200 * MB
    plan = offload.plan(path, **FLOAT32, ram=before + 2000 * MB)
    assert plan.on_demand_bytes > 40_000 * MB
    assert plan.resident_bytes < MB
