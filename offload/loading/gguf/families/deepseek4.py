"""DeepSeek-V4, with its compressed attention, hyper-connections and routing by token."""

from offload.loading.gguf.families.changes import RESHAPED
from offload.loading.gguf.families.family import Change, Family
from offload.loading.gguf.families.latent import HYPER_CONNECTION_NAMES, HYPER_CONNECTIONS, INDEXER
from offload.loading.gguf.families.layers import ONE_SWIGLU_LIMIT, kinds, per_layer
from offload.loading.gguf.families.settings import GROUPED_EXPERTS, PARTLY_ROTARY
from offload.loading.gguf.metadata import Metadata

_SQRT_SOFTPLUS = 4
_KIND_BY_RATIO = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}


def _attention_kinds(m: Metadata) -> list[str]:
    ratios = per_layer(m, "attention.compress_ratios")
    if not _KIND_BY_RATIO.keys() >= set(ratios):
        raise m.refusal(f"{m.architecture}.attention.compress_ratios")
    return [_KIND_BY_RATIO[each] for each in ratios]


def _compressor_names(module: str, prefix: str) -> dict[str, str]:
    return {
        f"{module}.position_bias": f"{prefix}_ape.weight",
        f"{module}.kv_proj": f"{prefix}_kv",
        f"{module}.gate_proj": f"{prefix}_gate",
        f"{module}.kv_norm": f"{prefix}_norm",
    }


FAMILIES = {
    "deepseek4": Family(
        "deepseek_v4",
        {
            **GROUPED_EXPERTS,
            **INDEXER,
            **HYPER_CONNECTIONS,
            **ONE_SWIGLU_LIMIT,
            **PARTLY_ROTARY,
            "intermediate_size": "expert_feed_forward_length",  # the config has one width
            "layer_types": _attention_kinds,
            "mlp_layer_types": kinds("moe", ffn_gate_tid2eid="hash_moe"),
            "sliding_window": "attention.sliding_window",
            "q_lora_rank": "attention.q_lora_rank",
            "o_groups": "attention.output_group_count",
            "o_lora_rank": "attention.output_lora_rank",
            "rope_theta": lambda m: m.get("rope.freq_base", 1e4),
            "compress_rope_theta": "attention.compress_rope_freq_base",
        },
        (Change("attn_output_a", RESHAPED),),  # Some files give each group an axis.
        names={
            **HYPER_CONNECTION_NAMES,
            **{f"hc_head.hc_{e}": f"output_hc_{e}.weight" for e in ("fn", "base", "scale")},
            **_compressor_names("self_attn.compressor", "attn_compressor"),
            **_compressor_names("self_attn.compressor.indexer", "indexer_compressor"),
            "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
            "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
            "self_attn.q_a_norm": "attn_q_a_norm",
            "self_attn.kv_proj": "attn_kv",
            "self_attn.kv_norm": "attn_kv_a_norm",
            **{f"self_attn.o_{each}_proj": f"attn_output_{each}" for each in "ab"},
            "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
        },
        unused="exp_probs_b_vl",  # It routes the tokens of images.
        fixed_keys={
            "expert_gating_func": (_SQRT_SOFTPLUS,),
            "expert_weights_norm": (True,),
            "embedding_length_out": lambda m: (
                m["embedding_length"] * m["hyper_connection.count"],
            ),
            "rope.scaling.attn_factor": (),  # llama.cpp does not use it here, and others might
        },
        inert_keys="hash_layer_count",  # Those layers have a table.
    )
}
