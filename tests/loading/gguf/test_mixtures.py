"""The large mixtures and hybrids: quantized, and with what their published files have or lack."""

import math
import random

import gguf
import pytest
import torch
import transformers
from support.gguf_cases import answers, case_model, case_of, case_sample
from support.gguf_models import rewrite
from support.tiny import relative_error, token_ids
from support.versions import require_type, skip_unless_recent
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import offload
from offload.layers.expert_modules import ExpertModule
from offload.loading.gguf.config import config_of
from offload.loading.gguf.families.llama3_rope import llama3_rope
from offload.loading.gguf.families.table import family_of
from offload.loading.gguf.metadata import Metadata
from offload.storage.folder import Folder
from offload.storage.gguf_files import read_gguf
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import OffloadedStorage

TYPES = gguf.GGMLQuantizationType
IDS = token_ids(1, 40)
QUICK = ("deepseek_v4", "llama4_text", "nemotron_h_latent")
SLOW = ("deepseek_v32", "glm_moe_dsa", "granitemoehybrid", "kimi_linear", "lfm2_moe", "mistral4")
SLOW += ("minimax_m2", "minimax_m3_vl_text", "glm5_next", "step3p7")


@pytest.fixture
def sample(tmp_path):
    """Returns a function that writes a case's file, changed as `rewrite` changes it."""

    def write(name, change=None, keys=None, target="changed"):
        skip_unless_recent("the shrunk configs are not those that the files were made from")
        require_type(case_of(name).model_type or name)
        path = case_sample(tmp_path, name)
        return rewrite(path, tmp_path / f"{target}.gguf", change, keys)

    return write


def load(path):
    return offload.load(path, dtype=torch.float32, gpu=0)


def error_against(reference, path, ids=IDS):
    return relative_error(load(path)(ids).logits, reference(ids).logits)


def quantize(tensors):
    for name, (data, kind) in tensors.items():
        is_matrix = data.ndim > 1 and data.shape[-1] % 32 == 0 and kind is TYPES.F32
        if is_matrix and not any(word in name for word in ("norm", "gate_inp", "_ape")):
            tensors[name] = gguf.quantize(data, TYPES.Q8_0), TYPES.Q8_0


def quantize_and_expand(tensors):
    quantize(tensors)
    for name, (data, kind) in tensors.items():
        if kind in (TYPES.Q8_0, TYPES.MXFP4):
            tensors[name] = gguf.dequantize(data, kind), TYPES.F32


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
def test_quantized_weights_are_multiplied_as_they_are_stored(name, sample, monkeypatch):
    expected = answers(load(sample(name, quantize_and_expand, target="expanded")), IDS)
    shapes, copied = [], set()
    find_shapes, read = ExpertModule.shapes, OffloadedStorage.read

    def note_shapes(module):
        shapes.extend(found := find_shapes(module))
        return found

    def note_copy(storage, *arguments):
        copied.add(id(storage))
        return read(storage, *arguments)

    monkeypatch.setattr(ExpertModule, "shapes", note_shapes)
    model = load(sample(name, quantize))
    monkeypatch.setattr(OffloadedStorage, "read", note_copy)
    assert relative_error(answers(model, IDS), expected) < 2e-5
    assert shapes
    assert all(each.gate and each.up.is_native and each.down.is_native for each in shapes)
    assert not [
        key
        for key, each in model.named_parameters()
        if isinstance(each, OffloadedTensor) and id(each.offloaded_storage) in copied
        if not key.endswith("position_bias")  # It is added, not multiplied.
    ]


def test_deepseek_v4_as_other_tools_write_it(sample):
    """The prompt is long enough for the layer that compresses 128 tokens into one."""

    def change(tensors):
        for layer in range(4):
            data, kind = tensors[name := f"blk.{layer}.attn_output_a.weight"]
            tensors[name] = data.reshape(2, -1, data.shape[-1]), kind
        tensors["blk.1.exp_probs_b_vl.bias"] = tensors["blk.1.exp_probs_b.bias"]

    path = sample("deepseek_v4", change, {"deepseek4.nextn_predict_layers": 1})
    assert error_against(case_model("deepseek_v4"), path, token_ids(1, 140)) < 2e-5


def test_deepseek_v4_is_never_run_without_the_compressors_that_it_has(sample):
    path = sample("deepseek_v4", keys={"deepseek4.attention.compress_ratios": [0] * 4})
    with pytest.raises(offload.CheckpointError, match=r"compressor.*has no place"):
        offload.plan(path)


def test_mistrals_queries_grow_past_the_original_context(sample):
    """The converter states the growth only for Mistral's own format, which becomes deepseek2."""
    keys = {"general.architecture": "deepseek2", "deepseek2.attention.temperature_scale": 0.1}
    path = sample("mistral4", keys=keys | {"deepseek2.attention.temperature_length": 64})
    reference, ids = case_model("mistral4"), token_ids(1, 100)
    assert error_against(reference, path, ids) < 2e-5
    assert error_against(reference, sample("mistral4", target="silent"), ids) < 2e-5
    reference.config.rope_parameters["llama_4_scaling_beta"] = 0.0
    assert error_against(reference, path, ids) > 1e-3


def test_deepseek_v3_has_its_groups_in_a_file_that_states_none(sample):
    def groups(**keys):
        keys = {f"deepseek2.{key}": value for key, value in (older | keys).items()}
        path = sample("deepseek_v3", keys=keys)
        metadata = Metadata(read_gguf(Folder("models", path.parent), path.name))
        config = config_of(metadata, family_of(metadata))
        return config.n_group, config.topk_group

    real = transformers.DeepseekV3Config()
    older = {"expert_group_count": None, "expert_group_used_count": None}
    older |= {"embedding_length": real.hidden_size, "vocab_size": real.vocab_size}
    older |= {"expert_count": real.n_routed_experts}
    assert groups() == (real.n_group, real.topk_group)
    assert groups(expert_count=384) == (1, 1)
    assert groups(expert_group_count=1, expert_group_used_count=1) == (1, 1)


@pytest.mark.parametrize(
    ("context", "last"), [(202752, "full"), (2**20, "shared")], ids=["GLM-5", "GLM-5.2"]
)
def test_glm_5s_indexers_where_the_file_does_not_list_them(context, last, sample):
    def give_every_layer_one(tensors):
        for name in [name for name in tensors if name.startswith("blk.0.indexer.")]:
            tensors |= {name.replace("blk.0.", f"blk.{n}."): tensors[name] for n in (1, 3)}

    keys = {"glm-dsa.attention.indexer.types": None, "glm-dsa.context_length": context}
    model = load(sample("glm_moe_dsa", give_every_layer_one, keys))
    assert model.config.indexer_types == ["full", "full", "full", last]


def test_llama_4_without_chunks_rotates_in_every_layer(sample):
    keys = {"llama4.attention.sliding_window": 0, "llama4.attention.rope_pattern": None}
    config = load(sample("llama4_text", keys=keys)).config
    assert config.layer_types == ["full_attention"] * 4
    assert config.no_rope_layers == [1] * 4


def test_a_decoder_that_has_no_causal_class_gets_a_head_and_a_loss(sample):
    path = sample("step3p7", lambda tensors: tensors.pop("output.weight"))
    reference = case_model("step3p7")
    reference.lm_head.weight = reference.get_input_embeddings().weight
    found, expected = (each(IDS, labels=IDS) for each in (load(path), reference))
    assert relative_error(found.logits, expected.logits) < 2e-5
    assert found.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v4", "deepseek4.attention.compress_ratios", [0, 4, 64, 4]),
        ("deepseek_v4", "deepseek4.attention.compress_ratios", [0, 4]),
        ("deepseek_v4", "deepseek4.swiglu_clamp_exp", [1.0, 1.0, 1.0, 2.0]),
        ("deepseek_v4", "deepseek4.expert_gating_func", 2),
        ("deepseek_v4", "deepseek4.expert_weights_norm", False),
        ("glm5_next", "glm5-next.swiglu_clamp_shexp", [3.0] * 4),
        ("llama4_text", "llama4.attention.sliding_window", 512),
        ("minimax_m2", "minimax-m2.expert_gating_func", 1),
        ("mistral4", "mistral4.attention.temperature_length", 16),
        ("nemotron_h_moe", "nemotron_h_moe.expert_used_count", [0, 2, 0, 3]),
        ("step3p7", "step35.attention.head_count", [4, 6, 8, 4]),
        ("step3p7", "step35.rope.scaling.factor", 2.0),
    ],
)
def test_what_transformers_cannot_follow_is_refused_by_name(name, key, value, sample):
    with pytest.raises(offload.CheckpointError, match=f"cannot follow its {key.partition('.')[2]}"):
        offload.plan(sample(name, keys={key: value}))


def frequencies(rope, size):
    config = transformers.LlamaConfig(
        head_dim=size, max_position_embeddings=2**20, rope_parameters=dict(rope)
    )
    return ROPE_INIT_FUNCTIONS["llama3"](config)[0].double()


def test_llama_3s_rule_is_recovered_from_its_factors():
    draw = random.Random(0).choice
    for _ in range(200):
        size, base = draw([8, 64, 128]), draw([1e4, 5e5, 5e6])
        rope = {"rope_type": "llama3", "rope_theta": base, "factor": draw([2.0, 8.0, 16.0])}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": draw([1.001, 4.0, 32.0])}
        rope |= {"original_max_position_embeddings": draw([256, 8192, 131072])}
        expected = frequencies(rope, size)
        factors = (base ** (-torch.arange(0, size, 2).double() / size) / expected).tolist()
        if math.isclose(max(factors), 1, rel_tol=1e-5):
            continue
        found = frequencies({"rope_theta": base, **llama3_rope(factors, base, 4096)}, size)
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=0, msg=str(rope))


@pytest.mark.parametrize("factors", [[1, 2, 1, 2], [1, 1.2, 1.3, 1.4, 8], [0.5, 1, 2], [1, 1]])
def test_other_factors_are_not_taken_for_llama_3s(factors):
    assert llama3_rope(factors, 1e4, 4096) is None
