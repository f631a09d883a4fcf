"""Finding an mmproj file, and refusing one that does not fit or is not understood."""

from contextlib import closing

import gguf
import pytest
import torch
from support.drafts import GREEDY, price_passes
from support.gguf_models import rewrite
from support.heads import head_sample
from support.mock_hub import MockHub
from support.tiny import relative_error
from support.vision import picture, said, their_inputs, tiny_pair, write_pair, write_samples

import offload
from offload.base.errors import CheckpointError, UsageError
from offload.cli.chat_flags import ChatFlags
from offload.config import Options
from offload.loading.inspection import inspect_model
from offload.loading.mmproj.files import find_mmproj
from offload.storage.folder import Folder

UNSLOTH = ["Qwen3.5-9B-Q4_K_M.gguf", "Qwen3.5-9B-UD-IQ2_XXS.gguf", "mmproj-BF16.gguf"]
UNSLOTH += ["mmproj-F16.gguf", "mmproj-F32.gguf"]
TWO_MODELS = ["gemma-3-4b-it-Q4_K_M.gguf", "gemma-3-12b-it-Q8_0.gguf"]


def found_among(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return find_mmproj(Folder("folder", folder), names[0])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (UNSLOTH, "mmproj-F16.gguf"),
        (["Q8_0/Qwen3.5-9B-Q8_0-00001-of-00002.gguf", *UNSLOTH], "mmproj-F16.gguf"),
        (["gemma-3-4b-it-Q4_K_M.gguf", "mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["gemma-3-4b-it-qat-q4_0.gguf", "mmproj-model-f16-4B.gguf"], "mmproj-model-f16-4B.gguf"),
        (
            ["Tiny.i1-Q4_K_S.gguf", "Tiny.mmproj-Q8_0.gguf", "Tiny.mmproj-f16.gguf"],
            "Tiny.mmproj-f16.gguf",
        ),
        (
            [*TWO_MODELS, "mmproj-gemma-3-12b-it-f16.gguf", "mmproj-gemma-3-4b-it-Q8_0.gguf"],
            "mmproj-gemma-3-4b-it-Q8_0.gguf",
        ),
        (["model.gguf", "mmproj.gguf"], "mmproj.gguf"),
        (TWO_MODELS, None),
        (["model.gguf", "other/mmproj.gguf"], None),
    ],
)
def test_the_file_is_found_as_publishers_name_it(tmp_path, names, expected):
    assert found_among(tmp_path, names) == expected


@pytest.mark.parametrize(
    "names",
    [
        [*TWO_MODELS, "mmproj-F16.gguf"],
        ["gemma-3-4b-it-Q4_K_M.gguf", "mmproj-medgemma-4b-it-f16.gguf"],
    ],
)
def test_a_file_that_may_be_another_models_is_not_guessed(tmp_path, names):
    with pytest.raises(CheckpointError, match="Name it with --mmproj"):
        found_among(tmp_path, names)


def test_load_gives_the_text_model_unless_it_is_asked(tmp_path):
    path = write_samples(tmp_path, "qwen3_vl")
    assert type(offload.load(path)).__name__ == "Qwen3ForCausalLM"
    reference, processor = tiny_pair("qwen3_vl")
    inputs = their_inputs(processor, picture(0), "Hm?")
    model = offload.load(path, mmproj="mmproj-qwen3_vl.gguf", dtype=torch.float32)
    with torch.no_grad():
        assert relative_error(model(**inputs).logits, reference(**inputs).logits) < 1e-4


def test_early_files_have_the_mlps_matrices_swapped(tmp_path):
    def swap(tensors):
        for name in [each for each in tensors if "ffn_up" in each]:
            other = name.replace("ffn_up", "ffn_down")
            tensors[name], tensors[other] = tensors[other], tensors[name]

    path = write_samples(tmp_path, "idefics3")
    rewrite(tmp_path / "mmproj-idefics3.gguf", tmp_path / "early.gguf", swap)
    reference, processor = tiny_pair("idefics3")
    inputs = their_inputs(processor, picture(0), "Hm?")
    model = offload.load(path, mmproj=tmp_path / "early.gguf", dtype=torch.float32)
    with torch.no_grad():
        assert relative_error(model(**inputs).logits, reference(**inputs).logits) < 1e-4


@pytest.mark.parametrize(
    ("change", "keys", "complaint"),
    [
        (None, {"clip.projector_type": "pixtral"}, "the projector 'pixtral'"),
        (None, {"clip.projector_type": "gemma3"}, "does not go with the architecture 'qwen3vl'"),
        (None, {"clip.vision.projection_dim": 64}, "for a model of width 64"),
        (None, {"clip.vision.n_wa_pattern": 8}, "clip.vision.n_wa_pattern of 8"),
        (None, {"clip.use_silu": True}, "clip.use_silu"),
        (None, {"clip.vision.block_count": 10**9}, "claims 1000000000 layers"),
        (None, {"clip.vision.embedding_length": 64}, r"with the shape \[32\], and its keys"),
        (lambda e: e.pop("mm.2.bias"), {}, "has no tensor mm.2.bias"),
        (lambda e: e.update({"v.pre_ln.weight": e["v.post_ln.weight"]}), {}, "'v.pre_ln.weight'"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, change, keys, complaint):
    path, own = write_samples(tmp_path, "qwen3_vl"), tmp_path / "mmproj-qwen3_vl.gguf"
    rewrite(own.rename(tmp_path / "whole"), own, change, keys)
    with pytest.raises(CheckpointError, match=complaint):
        inspect_model(path, Options(mmproj=own))
    # One that nobody has named leaves the text model, which says why it takes no images.
    template = ChatFlags().template(inspect_model(path, Options(mmproj="auto")))
    assert template.chat_prompt([said("Hello")]).ids
    with pytest.raises(UsageError, match=complaint):
        template.chat_prompt([said(picture(0), "Hello")])


def test_only_a_gguf_takes_one(tmp_path):
    write_pair(tmp_path, "idefics3")
    with pytest.raises(UsageError, match="not a GGUF"):
        inspect_model(tmp_path, Options(mmproj="mmproj.gguf"))


def test_it_comes_from_the_models_repository(tmp_path, monkeypatch):
    (folder := tmp_path / "repository").mkdir()
    write_samples(folder, "gemma3")
    (folder / "mmproj-gemma3.gguf").rename(folder / "mmproj-F16.gguf")
    (folder / "mmproj-F32.gguf").write_bytes(b"never read")
    reference, processor = tiny_pair("gemma3")
    inputs = their_inputs(processor, picture(0), "Hm?")
    with closing(MockHub(folder, tmp_path / "cache")) as hub, torch.no_grad():
        hub.install(monkeypatch)
        for is_offline in (False, True):
            options = {"mmproj": "auto", "dtype": torch.float32, "local_files_only": is_offline}
            logits = offload.load("test/model", **options)(**inputs).logits
            assert relative_error(logits, reference(**inputs).logits) < 1e-4


@pytest.mark.slow
def test_the_models_head_still_drafts(tmp_path, monkeypatch):
    price_passes(monkeypatch)
    path, key = head_sample(tmp_path, "qwen35moe"), "tokenizer.ggml.tokens"
    tokens = gguf.GGUFReader(path).fields[key].contents()
    tokens[-4:] = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
    path = rewrite(path, tmp_path / "seeing.gguf", keys={key: tokens})
    write_samples(tmp_path, "qwen3_5_moe")
    options = {"dtype": torch.float32, "mmproj": "mmproj-qwen3_5_moe.gguf", "draft": "mtp"}
    model, ids = offload.load(path, **options), torch.arange(5, 20)[None]
    expected = offload.load(path, dtype=torch.float32, draft="none").generate(ids, **GREEDY)
    assert model.generate(ids, **GREEDY).tolist() == expected.tolist()
    assert offload.stats(model).speculation.guesses
