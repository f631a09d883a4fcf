"""What a quantization_config may say. Any other key or value is refused by name.

The keys are those that transformers, Optimum, AutoGPTQ, GPTQModel, AutoAWQ, AutoRound, AutoFP8,
compressed-tensors and ModelOpt write. A key is harmless if the stored tensors mean the same with
any value of it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeGuard

import regex

from offload.base.errors import CheckpointError
from offload.storage.scaled.parts import Parts

MATCH_SECONDS = 2  # a real pattern takes microseconds, and a bad one can take years

# The tensors themselves show which modules are quantized.
_MODULE_LISTS = """
    modules_to_not_convert modules_to_convert ignored_layers ignore lm_head llm_int8_skip_modules
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
    quant_block_list to_quant_block_names packed_modules_mapping exclude_modules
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
_ATTENTION = """
    kv_cache_scheme kv_cache_quant_algo static_kv_dtype static_attention_dtype
    attention_input_activations
"""
_ACTIVATIONS = f"""
    act_bits act_data_type act_dynamic act_group_size act_sym act_per_tensor {_ATTENTION}
    static_kv_granularity static_attention_granularity kv_cache_quantized_layers
    kv_cache_schema_version kv_cache_deployment_supported
"""
_HARMLESS = f"quant_method {_MODULE_LISTS} {_CALIBRATION} {_KERNELS} {_ACTIVATIONS}"


@dataclass(frozen=True)
class Keys:
    """The keys of one method, or of one section of its config."""

    # The method's reader checks these, or finds the same facts in the tensors.
    free: str = ""
    # These may have only the listed values. Text is compared in lower case.
    limited: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)

    @cached_property
    def free_set(self) -> frozenset[str]:
        return frozenset(self.free.split())


# Zero points are stored whether or not the weights are symmetric.
_GROUPED = "bits w_bit group_size q_group_size desc_act sym zero_point format checkpoint_format"
_INTEGERS = {"pack_dtype": ("int32",), "data_type": ("int", "int_sym", "int_asym")}
_E4M3 = ("e4m3", "float8_e4m3fn", "fp8")

_GPTQ = Keys(
    f"{_GROUPED} dynamic", _INTEGERS | {"is_marlin_format": (False,), "version": ("gptq", "gemm")}
)
_AWQ = Keys(f"{_GROUPED} dynamic version", _INTEGERS | {"desc_act": (False,)})
# Where `moe_quant_algo` is set, ModelOpt's keys repeat it for other programs.
_FP8 = Keys(
    """weight_block_size weight_per_tensor dynamic group_size sym pack_dtype moe_group_size
    quantized_layers config_groups producer""",
    dict.fromkeys(("fmt", "format", "checkpoint_format", "store_dtype"), _E4M3)
    | {
        "expert_dtype": (*_E4M3, "fp4"),
        "moe_quant_algo": ("nvfp4",),
        "moe_quant_format": ("nvfp4-pack-quantized",),
        "quant_algo": ("mixed_precision",),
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
_BITSANDBYTES = Keys(
    """load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype
    bnb_4bit_quant_storage bnb_4bit_use_double_quant llm_int8_threshold llm_int8_has_fp16_weight
    llm_int8_enable_fp32_cpu_offload""",
    {"bnb_4bit_quant_type": ("nf4", "fp4")},
)
_COMPRESSED_TENSORS = Keys(
    """config_groups format sparsity_config transform_config quantization_status version
    global_compression_ratio run_compressed"""
)
# ModelOpt's config_groups repeat its quant_algo and quantized_layers, for other programs.
_MODELOPT = Keys(
    "quant_algo group_size quantized_layers config_groups producer quant_library quantization",
    {"has_zero_point": (False,)},
)
_AUTO_ROUND = Keys(
    "bits group_size sym data_type packing_format extra_config weight_block_size",
    {"fmt": _E4M3, "activation_scheme": ("dynamic", "static")},
)
_KEYS = {
    "fp8": _FP8,
    "mxfp8": _FP8,
    "mxfp4": Keys(),
    "bitsandbytes": _BITSANDBYTES,
    "gptq": _GPTQ,
    "awq": _AWQ,
    "compressed-tensors": _COMPRESSED_TENSORS,
    "modelopt": _MODELOPT,
    "auto-round": _AUTO_ROUND,
}
_ALIASES = {
    "intel/auto-round": "auto-round",
    **dict.fromkeys(("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), "modelopt"),
}


def text_of(value: Any) -> str:
    """Returns a setting in lower case. transformers' configs hold some as members of an enum."""
    return str(getattr(value, "value", value)).lower()


def is_pair(value: Any) -> TypeGuard[Sequence[int]]:
    """Whether a setting is two sizes."""
    is_list = isinstance(value, list | tuple)
    return is_list and [type(each) for each in value] == [int, int] and min(value) > 0


def _method(given: Mapping[str, Any]) -> str:
    if named := given.get("quant_method"):
        method = text_of(named)[:40]
        return _ALIASES.get(method, method)
    if given.get("load_in_4bit") or given.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in given or "quantization" in given else "an unnamed method"


class Settings:
    """A quantization_config whose method and keys are all understood."""

    def __init__(self, name: str, given: Any) -> None:
        self._parts = Parts(name, {})
        self.common: Mapping[str, Any] = given if isinstance(given, dict) else {}
        self.method = _method(self.common)
        if self.method not in _KEYS:
            raise self._parts.unsupported(self.method)
        own = _KEYS[self.method]
        self._keys = Keys(f"{_HARMLESS} {own.free}", own.limited)
        self.check(self.common, self._keys)
        self._rules = []
        for key in (dynamic := self.section(self.common, "dynamic")):
            if not key.startswith("-:"):  # those modules' tensors are not quantized
                matches = self.pattern(key.removeprefix("+:"), "the `dynamic` rule")
                self._rules.append((matches, self.section(dynamic, key, " in `dynamic`")))

    @property
    def rounds_attention(self) -> bool:
        """Whether the attention modules may have scales for their queries, keys and values."""
        return any(map(self.common.get, _ATTENTION.split()))

    def of(self, module: str) -> Mapping[str, Any]:
        """Returns one module's settings. As in GPTQModel, the first pattern in `dynamic` that
        matches the start of its name overrides the common ones."""
        overrides = next((each for matches, each in self._rules if matches(module)), {})
        return self.overridden(overrides, f" for {module} (in `dynamic`)")

    def overridden(self, overrides: Mapping[str, Any], place: str) -> Mapping[str, Any]:
        self.check(overrides, self._keys, place)
        given = {key: value for key, value in overrides.items() if value is not None}
        return {**self.common, **given} if given else self.common

    def section(self, given: Mapping[str, Any], key: str, place: str = "") -> Mapping[str, Any]:
        """Returns the settings that are nested under a key, if it has any."""
        if not isinstance(found := given.get(key) or {}, dict):
            raise self._parts.unsupported(f"{key[:60]}={str(found)[:60]}{place}")
        return found

    def check(self, given: Mapping[str, Any], keys: Keys, place: str = "") -> None:
        for key, value in given.items():
            if value in (None, [], {}):
                continue
            allowed = keys.limited.get(key)
            if text_of(value) in map(text_of, allowed) if allowed else key in keys.free_set:
                continue
            setting = f"{key[:60]}={str(value)[:60]}{place}"
            if allowed:
                raise self._parts.unsupported(setting)
            raise CheckpointError(
                f"{self._parts.name} has {setting} in its quantization_config, which offload "
                "does not read, and which may change what the weights mean. Use a GGUF of the "
                "model, or its unquantized checkpoint. If the key is only a note, remove it "
                "from config.json."
            )

    def pattern(self, text: str, kind: str, is_anchored: bool = True) -> Callable[[str], bool]:
        """Returns a function that says whether a module's name matches, from its start or not."""
        rule = f"{kind} {text[:60]!r}"
        try:
            compiled = regex.compile(text)
        except regex.error as error:
            raise self._parts.unsupported(f"{rule} ({error})") from error
        find = compiled.match if is_anchored else compiled.search

        def matches(module: str) -> bool:
            try:
                return find(module, timeout=MATCH_SECONDS) is not None
            except TimeoutError:
                raise self._parts.unsupported(f"{rule} (too slow to match)") from None

        return matches
