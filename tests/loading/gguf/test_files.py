"""Finding a GGUF, its splits, and the ways in which one can be wrong."""

import json
import random
import struct

import gguf
import numpy
import pytest
import torch
import transformers
from support.commands import invoke
from support.gguf_models import rewrite, sample, tiny_model
from support.tiny import relative_error, token_ids

import offload
from offload.storage.files import LocalFile
from offload.storage.folder import Folder
from offload.storage.gguf_files import choose_gguf
from offload.storage.gguf_format import Texts, read_header

FLOAT32, F32 = {"dtype": torch.float32}, gguf.GGMLQuantizationType.F32


@pytest.fixture
def path(tmp_path):
    return sample(tmp_path, "qwen3moe", "Q4_K_M")


def logits(name, **options):
    return offload.load(name, **FLOAT32, **options)(token_ids()).logits


def split(path):
    (folder := path.parent / "Q4_K_M").mkdir()
    rewrite(path, folder / "model.gguf", split_max_tensors=10, small_first_shard=True)
    return sorted(folder.iterdir())


def test_the_header_is_as_the_gguf_package_reads_it(path):
    (metadata, tensors, _), theirs = read_header(file := LocalFile(path)), gguf.GGUFReader(path)
    for key, field in theirs.fields.items():
        if not key.startswith("GGUF."):
            value = metadata.pop(key)
            assert numpy.array_equal(
                value.read() if isinstance(value, Texts) else value, field.contents()
            )
    assert not metadata
    assert len(tensors) == len(theirs.tensors)
    for each in theirs.tensors:
        assert tensors[each.name].shape == tuple(each.shape[::-1])
        assert file.read(*tensors[each.name].extent[1:]) == each.data.tobytes()


def test_every_way_of_naming_it(path, tmp_path):
    expected, folder = logits(path), path.parent
    (folder / "mmproj-F16.gguf").write_bytes(b"")
    assert torch.equal(logits(folder), expected)
    sample(folder, "qwen3moe")
    assert torch.equal(logits(f"{folder}:q4_k_m"), expected)
    assert torch.equal(logits(folder, gguf_file=path.name), expected)
    with pytest.raises(offload.OffloadError, match="is one file"):
        offload.plan(f"{path}:F32")
    (folder / "imatrix_Q4_K_M.gguf").write_bytes(b"")
    path = path.rename(folder / "model_Q4_K_M-imatrix.gguf")
    assert torch.equal(logits(f"{folder}:Q4_K_M"), expected)
    assert torch.equal(logits(path.rename(folder / "sha256-0123")), expected)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        *(
            (["Some-Long-Model-Q8_0.gguf", draft], "Some-Long-Model-Q8_0.gguf")
            for draft in (
                *("dflash-M-Q8_0.gguf", "eagle3-M-Q8_0.gguf", "dspark-M-Q8_0.gguf"),
                *("draft-M-Q8_0.gguf", "eagle-M-Q8_0.gguf"),
                *("M-mtp-Q8_0.gguf", "M-DFlash-Q8_0.gguf", "M-Q8_0-eagle3.gguf", "MTP/M-Q8_0.gguf"),
            )
        ),
        (["M-Q4_K_M.gguf", "M-MTP-Q8_0.gguf"], "M-MTP-Q8_0.gguf"),
        (["M-mtp-Q4_K_M.gguf", "M-mtp-Q8_0.gguf"], "M-mtp-Q8_0.gguf"),
        (["M-Q4_K_M.gguf", "dflash-M-Q8_0.gguf", "M-dspark-Q8_0.gguf"], None),
    ],
)
def test_a_drafts_file_is_never_chosen(names, chosen, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    if chosen:
        assert choose_gguf(Folder("models", tmp_path), "Q8_0") == chosen
    else:
        with pytest.raises(offload.CheckpointError, match="has no Q8_0"):
            choose_gguf(Folder("models", tmp_path), "Q8_0")


@pytest.mark.parametrize("tag", ["IQ4_XS", "UD-IQ4_XS"])
@pytest.mark.parametrize("other_is_split", [False, True])
def test_a_tag_names_its_own_type_whichever_is_split(tag, other_is_split, tmp_path):
    names = {}
    for each in ("IQ4_XS", "UD-IQ4_XS"):
        is_split = (each == tag) != other_is_split
        names[each] = f"{each}/M-{each}-00001-of-00002.gguf" if is_split else f"M-{each}.gguf"
        (tmp_path / names[each]).parent.mkdir(exist_ok=True)
        (tmp_path / names[each]).touch()
    assert choose_gguf(Folder("models", tmp_path), tag) == names[tag]


def test_a_folder_with_several_lists_them(path):
    sample(path.parent, "qwen3moe")
    listing = r"\s+[\d.]+ kB  qwen3moe-Q4_K_M.gguf\s+[\d.]+ kB  qwen3moe-F32.gguf"
    with pytest.raises(offload.CheckpointError, match=f"has 2 GGUF models.*:F32{listing}"):
        offload.plan(path.parent)
    with pytest.raises(offload.CheckpointError, match=f"has no Q4_K\\..*{listing}"):
        offload.plan(f"{path.parent}:Q4_K")


def test_splits(path):
    expected, parts = logits(path), split(path)
    path.unlink()
    for name in (parts[0], parts[2], f"{path.parent}:Q4_K_M"):
        assert torch.equal(logits(name), expected)
    with pytest.raises(offload.CheckpointError, match="Keep the splits in one folder"):
        offload.plan(parts[1].rename(path))
    with pytest.raises(offload.CheckpointError, match=f"{parts[1].name} is missing"):
        offload.plan(parts[0])


def test_prediction_layers_are_skipped(tmp_path):
    def add_a_layer(tensors):
        tensors |= {k.replace("blk.1.", "blk.2."): v for k, v in tensors.items() if "blk.1." in k}
        tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]

    keys = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    path = rewrite(source := sample(tmp_path, "glm4moe"), tmp_path / "more.gguf", add_a_layer, keys)
    assert torch.equal(logits(path), logits(source))


def test_deepseek_from_before_its_attention_was_split(tmp_path):
    reference = tiny_model("deepseek_v2")

    def join(tensors):
        for index, layer in enumerate(reference.model.layers):
            del tensors[f"blk.{index}.attn_k_b.weight"], tensors[f"blk.{index}.attn_v_b.weight"]
            tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.numpy(), F32

    sizes = {"key_length": 40, "value_length": 16, "key_length_mla": None, "value_length_mla": None}
    keys = {f"deepseek2.attention.{name}": value for name, value in sizes.items()}
    path = rewrite(sample(tmp_path, "deepseek_v2"), tmp_path / "older.gguf", join, keys)
    assert relative_error(logits(path), reference(token_ids()).logits) < 2e-5


@pytest.mark.parametrize(
    ("name", "leaf"), [("qwen3moe", "ffn_up_exps"), ("gpt_oss", "ffn_up_exps"), ("llama", "attn_q")]
)
def test_types_that_are_mixed_unusually(name, leaf, tmp_path):
    def narrow(tensors):
        data, _ = tensors[key := f"blk.0.{leaf}.weight"]
        tensors[key] = data.astype(numpy.float16), gguf.GGMLQuantizationType.F16

    path = rewrite(source := sample(tmp_path, name), tmp_path / "mixed.gguf", narrow)
    assert relative_error(logits(path), logits(source)) < 1e-5


def test_it_is_a_pretrained_model(path, tmp_path):
    model, tokenizer = offload.load(path, **FLOAT32), offload.load_tokenizer(path)
    assert type(model) is transformers.Qwen3MoeForCausalLM
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id
    generator = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    assert generator([{"role": "user", "content": "é"}], max_new_tokens=2)[0]["generated_text"][1]
    model.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert relative_error(saved(token_ids()).logits, model(token_ids()).logits) < 1e-5


def test_the_commands(path):
    outcome = invoke("run", path, "Hello", "-n", 3, "--json")
    assert outcome.status == 0, outcome.err
    assert "Q5_0" in json.loads(outcome.out)["plan"]["formats"]
    assert "Q5_0" in invoke("plan", path).out.splitlines()[0]
    assert "would expand a GGUF" in invoke("bench", path, "--against", "transformers").err


def test_only_float32_by_name_is_exact(path):
    assert 1e-4 < relative_error(offload.load(path)(token_ids()).logits, logits(path)) < 0.3


def patch(offset, code, value):
    return lambda data: struct.pack_into(code, data, offset, value)


def cut(length):
    return lambda data: data.__delitem__(slice(length, None))


def patch_type(data):
    struct.pack_into("<I", data, data.index(b"output_norm.weight") + 18 + 12, 99)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut(0), "truncated"),
        (cut(2000), "truncated"),
        (cut(-100), "truncated"),
        (patch(0, "4s", b"ggjt"), "does not begin with GGUF"),
        (patch(4, "<I", 4), "version 4"),
        (patch(4, ">I", 3), "big-endian"),
        (patch(8, "<Q", 2**60), "tensors, and the limit is 262144"),
        (patch(16, "<Q", 2**20), "keys, and the limit is 65536"),
        (patch(24, "<Q", 2**50), "the limit is 256 MB"),
        (patch_type, "ggml type 99"),
    ],
)
def test_a_damaged_file(path, damage, cause):
    damage(data := bytearray(path.read_bytes()))
    path.write_bytes(data)
    with pytest.raises(offload.CheckpointError, match=cause):
        offload.load(path)


def add_a_scale(tensors):
    tensors["blk.0.attn_q.scale"] = numpy.ones(2, numpy.float32), F32


def add_a_stray_layer(tensors):
    tensors["blk.2.attn_q.weight"] = tensors["blk.1.attn_q.weight"]


def shorten(tensors):
    data, kind = tensors["blk.0.ffn_gate_exps.weight"]
    tensors["blk.0.ffn_gate_exps.weight"] = data[:2], kind


@pytest.mark.parametrize(
    ("keys", "change", "cause"),
    [
        ({"general.architecture": "clip"}, None, "projector"),
        ({"general.architecture": "dflash"}, None, "a draft head"),
        ({"general.type": "adapter"}, None, "an adapter"),
        ({"general.architecture": "novel"}, None, "architecture 'novel'.*--config"),
        ({"qwen3moe.embedding_length": None}, None, "lacks the key qwen3moe.embedding_length"),
        ({"qwen3moe.embedding_length": "wide"}, None, "does not describe a usable model"),
        ({"qwen3moe.block_count": 10**9}, None, "claims 1000000000 layers"),
        ({"qwen3moe.expert_count": 10**9}, None, "passes the limit"),
        ({"qwen3moe.attention.causal": False}, None, "cannot follow its attention.causal"),
        ({}, add_a_scale, "attn_q.scale.*no place"),
        ({}, add_a_stray_layer, "blk.2.attn_q.weight.*no place"),
        ({"qwen3moe.attention.layer_norm_rms_epsilon": None}, None, "lacks the key.*rms_epsilon"),
        ({}, shorten, "gate_up_proj with the shape"),
        (
            {},
            lambda tensors: tensors.pop("blk.1.attn_v.weight"),
            "lacks model.layers.1.self_attn.v_proj",
        ),
    ],
)
def test_what_is_no_usable_model(path, keys, change, cause):
    with pytest.raises(offload.CheckpointError, match=cause):
        offload.load(rewrite(path, path.with_name("other.gguf"), change, keys))


def test_a_missing_file_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("absent.gguf", "models/absent.gguf", tmp_path / "a" / "absent.gguf"):
        with pytest.raises(offload.CheckpointError, match=r"absent\.gguf is missing"):
            offload.load(name)


def test_a_header_with_random_damage_is_refused_or_stays_in_its_file(path):
    rng, whole = random.Random(0), path.read_bytes()
    end, refused = (
        min(each.extent.offset for each in read_header(LocalFile(path)).tensors.values()),
        0,
    )
    for _ in range(400):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(end)] = rng.choice([0, 1, 9, 127, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            metadata, tensors, _ = read_header(LocalFile(path))
        except offload.CheckpointError:
            refused += 1
            continue
        assert all(sum(each.extent[1:]) <= len(data) for each in tensors.values())
        assert all(len(e.read()) == len(e) for e in metadata.values() if isinstance(e, Texts))
    assert 0 < refused < 400
