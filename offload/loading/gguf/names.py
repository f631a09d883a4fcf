"""The names that a GGUF file has for a transformers model's tensors."""

from offload.loading.gguf.families.changes import by_expert, by_latent_head, by_rows, halves

# The end of a name in the model, less .weight or .bias, and the names that a file may have for it.
OUTER_NAMES = {
    "embed_tokens": ("token_embd",),
    "norm": ("output_norm",),
    "lm_head": ("output",),
    "embed_tokens_per_layer": ("per_layer_token_embd",),
    "per_layer_model_projection": ("per_layer_model_proj",),
    "per_layer_projection_norm": ("per_layer_proj_norm",),
}
LAYER_NAMES = {
    "input_layernorm": ("attn_norm",),
    "post_attention_layernorm": ("post_attention_norm", "ffn_norm"),
    "pre_feedforward_layernorm": ("ffn_norm",),
    "pre_feedforward_layernorm_2": ("pre_ffw_norm_2",),
    **{f"post_feedforward_layernorm{each}": (f"post_ffw_norm{each}",) for each in ("", "_1", "_2")},
    "layer_scalar": ("layer_output_scale.weight",),
    "per_layer_input_gate": ("inp_gate",),
    "per_layer_projection": ("proj",),
    "post_per_layer_input_norm": ("post_norm",),
    "router.proj": ("ffn_gate_inp",),
    "router.scale": ("ffn_gate_inp.scale",),
    "router.per_expert_scale": ("ffn_down_exps.scale",),
    "experts.gate_up_proj": ("ffn_gate_up_exps.weight",),
    "experts.down_proj": ("ffn_down_exps.weight",),
    **{f"self_attn.{each}_proj": (f"attn_{each}",) for each in ("q", "k", "v", "qkv")},
    **{f"self_attn.{each}_proj": (f"attn_{each}",) for each in ("q_a", "q_b", "kv_b")},
    **{f"self_attn.{each}_norm": (f"attn_{each}_norm",) for each in "qk"},
    **{f"self_attn.{each}_layernorm": (f"attn_{each}_norm",) for each in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": ("attn_kv_a_mqa",),
    "self_attn.o_proj": ("attn_output",),
    "self_attn.sinks": ("attn_sinks.weight",),
    "linear_attn.in_proj_qkv": ("attn_qkv",),
    "linear_attn.in_proj_z": ("attn_gate",),
    "linear_attn.in_proj_qkvz": ("ssm_in",),
    "linear_attn.in_proj_a": ("ssm_alpha",),
    "linear_attn.in_proj_b": ("ssm_beta",),
    "linear_attn.in_proj_ba": ("ssm_ba",),
    "linear_attn.conv1d": ("ssm_conv1d",),
    "linear_attn.norm": ("ssm_norm",),
    "linear_attn.out_proj": ("ssm_out",),
    "linear_attn.A_log": ("ssm_a",),
    "linear_attn.dt_bias": ("ssm_dt.bias",),
    **{f"mlp.{each}_proj": (f"ffn_{each}",) for each in ("gate", "up", "down")},
    "mlp.gate_up_proj": ("ffn_up",),
    "shared_mlp.input_linear": ("ffn_gate_up_shexp", "ffn_gate_up"),
    "shared_mlp.output_linear": ("ffn_down_shexp", "ffn_down"),
    "mlp.gate": ("ffn_gate_inp",),
    "mlp.router": ("ffn_gate_inp",),
    "mlp.gate.e_score_correction_bias": ("exp_probs_b.bias",),
    "mlp.experts.gate_up_proj": ("ffn_gate_up_exps.weight",),
    "mlp.experts.gate_up_proj_bias": ("ffn_gate_up_exps.bias",),
    "mlp.experts.down_proj": ("ffn_down_exps.weight",),
    "mlp.experts.down_proj_bias": ("ffn_down_exps.bias",),
    "mlp.shared_expert_gate": ("ffn_gate_inp_shexp",),
    **{
        f"mlp.{owner}.{each}_proj": (f"ffn_{each}_shexp",)
        for owner in ("shared_expert", "shared_experts")
        for each in ("gate", "up", "down")
    },
}
MLP_SYNONYM = "block_sparse_moe"

# One tensor in the model and several in a file, and the other way round.
SPLIT_IN_FILE = {
    "ffn_gate_up_exps": by_expert("ffn_gate_exps", "ffn_up_exps"),
    "ffn_gate_up_shexp": by_rows("ffn_gate_shexp", "ffn_up_shexp", lengths=halves),
    "ffn_gate_up": by_rows("ffn_gate", "ffn_up", lengths=halves),
    "attn_kv_b": by_latent_head("attn_k_b", "attn_v_b"),
}
JOINED_IN_FILE = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# They become settings of the config.
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
