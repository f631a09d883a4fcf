"""Qwen4, with the names of layers that its published config has."""

from support.gguf_cases import Case

CASES = {
    "qwen4_exp_text": Case(
        {
            "layer_types": ["linear_attention", "indexed_attention"] * 2,
            **{"output_gate_type": "sigmoid", "hc_lowrank": 32, "seed": 7},
            **{"indexer_n_heads": 4, "indexer_head_dim": 64, "head_dim": 32},
            "rope_parameters": {
                **{"rope_type": "default", "rope_theta": 700.0, "partial_rotary_factor": 0.25},
                **{"mrope_section": [2, 1, 1], "mrope_interleaved": True},
            },
        },
        # With a type that transformers does not know, the converter keeps those names.
        published={
            "model_type": "unknown",
            "layer_types": ["linear_attention", "full_attention"] * 2,
        },
        flags=("--no-mtp",),
    )
}
