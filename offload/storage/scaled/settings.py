"""What a quantization_config may say. Any other key or value is refused by name.

The keys are those that transformers, Optimum, AutoGPTQ, GPTQModel, AutoAWQ, AutoRound and AutoFP8
write. A key is harmless if the stored tensors mean the same with any value of it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import regex

from offload.base.errors import CheckpointError
from offload.storage.scaled.parts import Parts

MATCH_SECONDS = 2  # a real pattern takes microseconds, and a bad one can take years

# The tensors themselves show which modules are quantized.
_MODULE_LISTS = """
    modules_to_not_convert modules_to_convert ignored_layers ignore lm_head llm_int8_skip_modules
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
    quant_block_list to_quant_block_names packed_modules_mapping
"""
# These record how the codes were found, and by which program.
_CALIBRATION = """
    meta method provider autoround_version model_name_or_path model_file_base_name tokenizer dataset
    batch_size train_bs nsamples seqlen model_seqlen pad_token_id cache_block_outputs damp_percent
    damp_auto_increment true_sequential static_groups act_group_aware mse gptaq foem hessian
    fallback amp iters lr minmax_lr gradient_accumulate_steps enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input use_quant_input low_gpu_mem_usage scale_dtype
"""
# These choose among another library's kernels.
_KERNELS = """
    backend dequantize use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length
    do_fuse fuse_max_seq_len modules_to_fuse
"""
# These say how to round activations and the KV cache, which offload keeps as floats.
_ACTIVATIONS = """
    act_bits act_data_type act_dynamic act_group_size act_sym act_per_tensor kv_cache_scheme
    static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity
"""
_HARMLESS = frozenset(
    f"quant_method {_MODULE_LISTS} {_CALIBRATION} {_KERNELS} {_ACTIVATIONS}".split()
)


@dataclass(frozen=True)
class _Keys:
    """The keys of one method, besides the harmless ones that all methods share."""

    # The method's reader checks these, or finds the same facts in the tensors.
    free: str = ""
    # These may have only the listed values. Text is compared in lower case.
    limited: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)


# Zero points are stored whether or not the weights are symmetric.
_GROUPED = "bits w_bit group_size q_group_size desc_act sym zero_point format checkpoint_format"
_INTEGERS = {"pack_dtype": ("int32",), "data_type": ("int", "int_sym", "int_asym")}
_E4M3 = ("e4m3", "float8_e4m3fn", "fp8")

_GPTQ = _Keys(
    f"{_GROUPED} dynamic", _INTEGERS | {"is_marlin_format": (False,), "version": ("gptq", "gemm")}
)
_AWQ = _Keys(f"{_GROUPED} dynamic version", _INTEGERS | {"desc_act": (False,)})
_FP8 = _Keys(
    "weight_block_size weight_per_tensor dynamic group_size sym pack_dtype",
    dict.fromkeys(("fmt", "format", "checkpoint_format", "store_dtype", "expert_dtype"), _E4M3)
    | {
        "activation_scheme": ("dynamic", "static"),
        "scale_fmt": ("float", "float32", "ue8m0"),
        "weight_scale_method": ("tensor", "row", "block"),
        "weight_scale_semantics": ("inverse",),
        "is_checkpoint_fp8_serialized": (True,),
        "bits": (8,),
        "data_type": ("fp", "fp8"),
        "desc_act": (False,),
    },
)
_BITSANDBYTES = _Keys(
    """load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype
    bnb_4bit_quant_storage bnb_4bit_use_double_quant llm_int8_threshold llm_int8_has_fp16_weight
    llm_int8_enable_fp32_cpu_offload""",
    {"bnb_4bit_quant_type": ("nf4", "fp4")},
)
_KEYS = {"fp8": _FP8, "mxfp4": _Keys(), "bitsandbytes": _BITSANDBYTES, "gptq": _GPTQ, "awq": _AWQ}


def text_of(value: Any) -> str:
    """Returns a setting in lower case. transformers' configs hold some as members of an enum."""
    return str(getattr(value, "value", value)).lower()


class Settings:
    """A quantization_config whose method and keys are all understood."""

    def __init__(self, name: str, given: Any) -> None:
        self._parts = Parts(name, {})
        given = given if isinstance(given, dict) else {}
        is_bnb = given.get("load_in_4bit") or given.get("load_in_8bit")
        method = given.get("quant_method") or ("bitsandbytes" if is_bnb else "an unnamed method")
        self.method = text_of(method)[:40]
        if self.method not in _KEYS:
            raise self._parts.unsupported(self.method)
        self._keys = _KEYS[self.method]
        self._known = _HARMLESS | {*self._keys.free.split(), *self._keys.limited}
        self.common: Mapping[str, Any] = given
        self._check(given)
        self._rules = self._compile(given.get("dynamic") or {})

    def of(self, module: str) -> Mapping[str, Any]:
        """Returns one module's settings. As in GPTQModel, the first pattern in `dynamic` that
        matches the start of its name overrides the common ones."""
        for pattern, overrides in self._rules:
            if self._matches(pattern, module):
                self._check(overrides, f" for {module} (in `dynamic`)")
                return {**self.common, **overrides}
        return self.common

    def _matches(self, pattern: Any, module: str) -> bool:
        try:
            return pattern.match(module, timeout=MATCH_SECONDS) is not None
        except TimeoutError:
            rule = f"the `dynamic` rule {pattern.pattern[:60]!r}"
            raise self._parts.unsupported(f"{rule} (too slow to match)") from None

    def _check(self, given: Mapping[str, Any], place: str = "") -> None:
        for key, value in given.items():
            if value in (None, [], {}):
                continue
            setting = f"{key[:60]}={str(value)[:60]}{place}"
            if key not in self._known:
                raise CheckpointError(
                    f"{self._parts.name} has {setting} in its quantization_config, which offload "
                    "does not read, and which may change what the weights mean. Use a GGUF of the "
                    "model, or its unquantized checkpoint. If the key is only a note, remove it "
                    "from config.json."
                )
            allowed = self._keys.limited.get(key)
            if allowed and text_of(value) not in map(text_of, allowed):
                raise self._parts.unsupported(setting)

    def _compile(self, dynamic: Any) -> list[tuple[Any, Mapping[str, Any]]]:
        """Compiles the rules, but for those with "-:", whose modules' tensors are not quantized."""
        if not isinstance(dynamic, dict):
            raise self._parts.unsupported(f"dynamic={str(dynamic)[:60]}")
        rules: list[tuple[Any, Mapping[str, Any]]] = []
        for pattern, overrides in dynamic.items():
            if pattern.startswith("-:"):
                continue
            rule = f"the `dynamic` rule {pattern[:60]!r}"
            if not isinstance(overrides, dict):
                raise self._parts.unsupported(f"{rule} set to {str(overrides)[:60]}")
            try:
                rules.append((regex.compile(pattern.removeprefix("+:")), overrides))
            except regex.error as error:
                raise self._parts.unsupported(f"{rule} ({error})") from error
        return rules
