"""Each key of a file is followed or refused. The references are transformers models that have the
samples' weights, and the config that the changed keys describe."""

import gguf
import numpy
import pytest
import torch
from support.gguf_models import rewrite, sample, tiny_model
from support.tiny import relative_error, token_ids

import offload

LOCAL, GLOBAL = "sliding_attention", "full_attention"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
ARCHITECTURES = {"gpt_oss": "gpt-oss", "ministral3": "mistral3", "youtu": "deepseek2"}
ARCHITECTURES |= {"deepseek_v2": "deepseek2", "deepseek_v3": "deepseek2", "mixtral": "llama"}
TOWER = ("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight", "a.conv1d.0.weight")


def changed(folder, name, own_keys, other_keys=None, change=None):
    prefix = ARCHITECTURES.get(name, name)
    keys = {f"{prefix}.{key}": value for key, value in own_keys.items()} | (other_keys or {})
    return rewrite(sample(folder, name), folder / "changed.gguf", change, keys)


def error_of(path, reference):
    ids = token_ids(1, 40)
    return relative_error(offload.load(path, dtype="float32")(ids).logits, reference(ids).logits)


def rope_of(name, **settings):
    return {"rope_parameters": tiny_model(name).config.rope_parameters | settings}


def add_towers(tensors):
    for name in TOWER:
        tensors[name] = numpy.ones((32, 32), numpy.float32), gguf.GGMLQuantizationType.F32


FOLLOWED = [
    ("gemma3", {WINDOW: None}, {"layer_types": [GLOBAL] * 6}),
    ("gemma3", {WINDOW: 0, PATTERN: 2}, {"layer_types": [GLOBAL] * 6}),
    ("gemma3", {PATTERN: 3}, {"layer_types": [LOCAL, LOCAL, GLOBAL] * 2}),
    ("gemma3", {PATTERN: 1}, {"layer_types": [GLOBAL] * 6}),
    ("gemma3", {PATTERN: 0}, {"layer_types": [LOCAL] * 6}),
    ("gemma3", {PATTERN: [False, True] * 3}, {"layer_types": [GLOBAL, LOCAL] * 3}),
    ("gemma3", {"final_logit_softcapping": 0.5}, {"final_logit_softcapping": 0.5}),
    ("gemma2", {PATTERN: [False, True]}, {"layer_types": [GLOBAL, LOCAL]}),
    ("gpt_oss", {PATTERN: 1}, {"layer_types": [GLOBAL] * 2}),
    ("granite", {"embedding_scale": 0.0}, {"embedding_multiplier": 1.0}),
    ("glm4moe", {"expert_weights_scale": 2.0}, {"routed_scaling_factor": 2.0}),
    ("deepseek_v3", {"expert_weights_scale": 0.0}, {"routed_scaling_factor": 1.0}),
    ("phi3", {"rope.scaling.attn_factor": 1.5}, rope_of("phi3", attention_factor=1.5)),
    (
        "ministral3",
        {"rope.scaling.yarn_log_multiplier": 0.5},
        rope_of("ministral3", mscale_all_dim=0.5),
    ),
]


@pytest.mark.parametrize(("name", "keys", "settings"), FOLLOWED)
def test_a_key_that_is_followed(name, keys, settings, tmp_path):
    path, reference = changed(tmp_path, name, keys), tiny_model(name, **settings)
    assert error_of(path, reference) < 2e-5 < error_of(path, tiny_model(name))
    prompt, greedy = token_ids(1, 30), {"max_new_tokens": 3, "min_new_tokens": 3, "eos_token_id": 2}
    answer = offload.load(path, dtype="float32").generate(prompt, **greedy)
    assert torch.equal(answer, reference.generate(prompt, **greedy))


HARMLESS = [
    ("qwen2", {"use_parallel_residual": True}),
    ("qwen3", {"attention.head_count": [4, 4], "feed_forward_length": [32, 32]}),
    ("qwen3", {"pooling_type": 0, "expert_group_count": 0, "rope.scaling.factor": 0.0}),
    ("llama", {"tensor_data_layout": "Meta AI original pth", "attention.causal": True}),
    ("qwen3moe", {"expert_shared_feed_forward_length": 0, "expert_weights_norm": True}),
    ("gemma3", {"final_logit_softcapping": 0.0, "attn_logit_softcapping": 0.0}),
    ("youtu", {"expert_weights_norm": True, "expert_gating_func": 2}),
]
NOTES = {
    "general.anything": "new",
    "quantize.imatrix.entries_count": 196,
    "mradermacher.convert_type": "hf",
    "someone.quantized_by": "someone",
}


@pytest.mark.parametrize(("name", "keys"), HARMLESS)
def test_keys_that_change_nothing(name, keys, tmp_path):
    assert error_of(changed(tmp_path, name, keys, NOTES), tiny_model(name)) < 2e-5


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v2", "expert_weights_norm", True),
        ("deepseek_v2", "expert_gating_func", 2),
        ("deepseek_v3", "attention.temperature_scale", 0.1),
        ("deepseek_v3", "rope.scaling.attn_factor", 0.5),
        ("granite", "rope.scaling.finetuned", False),
        ("llama", "rope.scaling.factor", 4.0),
        ("mixtral", "expert_group_count", 2),
        ("mixtral", "expert_used_count", [1, 2]),
        ("ministral3", "realtime_delay_tokens", 6),
        ("qwen3", "attention.head_count_kv", [2, 1]),
        ("qwen3", "attention.value_length", 8),
        ("qwen3", "attention.rope_pattern", [True, False]),
        ("qwen3", WINDOW, 8),
        ("qwen3", "rope.scaling.attn_factor", 0.5),
        ("qwen3", "rope.scaling.type", "novel"),
        ("qwen3", "rope.dimension_sections", 3),
        ("qwen35", "rope.dimension_sections", [1, 1, 1, 1]),
        ("qwen35", "rope.section_order", "zyxt"),
        ("qwen35", "ssm.v_head_reordered", False),
        ("gemma", "rope.dimension_count", 4),
        ("gemma2", "rope.freq_base_swa", 500.0),
        ("gemma3", PATTERN, [True]),
        ("gemma4", "rope.dimension_count_swa", 4),
        ("gpt_oss", "rope.freq_base_swa", 500.0),
    ],
)
def test_a_setting_that_transformers_lacks_is_refused(name, key, value, tmp_path):
    with pytest.raises(offload.CheckpointError, match=f"cannot follow its {key}"):
        offload.plan(changed(tmp_path, name, {key: value}))


def test_gemma4_with_a_window_in_its_last_layer_is_refused(tmp_path):
    with pytest.raises(offload.CheckpointError, match="sliding_window_pattern"):
        offload.plan(changed(tmp_path, "gemma4", {PATTERN: [True, False, False, True]}))


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("key", ["prism.novel", "qwen3.never_seen", "fork.rotation"])
def test_an_unknown_key_is_refused_unless_the_user_ignores_it(
    key, has_config, tmp_path, monkeypatch
):
    path = changed(tmp_path, "qwen3", {}, {key: 1})
    options = {"config": tiny_model("qwen3").config} if has_config else {}
    with pytest.raises(offload.CheckpointError, match=key):
        offload.plan(path, **options)
    monkeypatch.setenv("OFFLOAD_IGNORE_GGUF_KEYS", f"other.key,{key[:-2]}*")
    assert offload.plan(path, **options).weight_bytes


def test_ollamas_gemma3_leaves_settings_out(tmp_path):
    absent = ("rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor")
    keys = dict.fromkeys((*absent, "attention.layer_norm_rms_epsilon"))
    keys |= {"context_length": 131072, "vision.block_count": 27, "mm.tokens_per_image": 256}
    path = changed(tmp_path, "gemma3", keys, change=add_towers)
    assert error_of(path, tiny_model("gemma3")) < 2e-5
    assert offload.plan(path).weight_bytes == offload.plan(sample(tmp_path, "gemma3")).weight_bytes


def test_ollamas_qwen35_has_its_own_names(tmp_path):
    def rename(tensors):
        add_towers(tensors)
        tensors["mtp.fc.weight"] = tensors[TOWER[0]]
        tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")

    keys = {"rope.dimension_sections": None, "mrope_sections": [2, 1, 1], "image_token_id": 7}
    keys |= {"attention.head_count_kv": [0, 2], "ssm.v_head_reordered": True}
    assert error_of(changed(tmp_path, "qwen35", keys, change=rename), tiny_model("qwen35")) < 2e-5


def test_ollamas_ministral_has_its_own_names(tmp_path):
    usual = ("attention.temperature_scale", "rope.scaling.yarn_log_multiplier")
    keys = dict.fromkeys(usual) | {"rope.scaling_beta": 0.5, "rope.scaling.mscale_all_dim": 1.0}
    keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.original_context_length": 16}
    rope = rope_of("ministral3", llama_4_scaling_beta=0.5, original_max_position_embeddings=16)
    path = changed(tmp_path, "ministral3", keys, change=add_towers)
    assert error_of(path, tiny_model("ministral3", **rope)) < 2e-5
