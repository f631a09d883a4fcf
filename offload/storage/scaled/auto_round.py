"""Reads the config of Intel's AutoRound, which packs its weights as other libraries do."""

from collections.abc import Mapping, Sequence
from typing import Any

from offload.storage.scaled.grouped import join_awq_modules, join_gptq_modules
from offload.storage.scaled.parts import Parts
from offload.storage.scaled.schemes import Scheme, join_by_scheme
from offload.storage.scaled.settings import Settings, is_pair, text_of
from offload.storage.scaled.tiles import BY_ROW, BY_TENSOR, Tile

# These pack as GPTQ does. The value says whether each zero point is stored less one.
_AS_GPTQ = {"auto_round:auto_gptq": True, "auto_round": False, "auto_round:gptqmodel": False}
_AS_AWQ = "auto_round:auto_awq"
_BY_ROW = ("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static")
_FLOAT_TYPES = (
    *("fp", "fp8", "fp8_sym", "mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil", "mx_fp4_rceil"),
    *("mx_fp8_rceil", "mx_fp4e2m1", "mx_fp8e4m3", "nv_fp", "nv_fp4"),
)


def join_auto_round(parts: Parts, settings: Settings) -> None:
    packing = text_of(settings.common.get("packing_format"))
    if packing not in (*_AS_GPTQ, _AS_AWQ, *_BY_ROW):
        named = settings.common.get("packing_format")
        what = f"the packing_format {str(named)[:60]!r}" if named else "no packing_format"
        raise parts.unsupported(f"AutoRound and {what}")
    layers = _Layers(parts, settings)
    # Any packing may have some modules in floats.
    join_by_scheme(parts, layers.float_schemes)
    if packing == _AS_AWQ:
        join_awq_modules(parts, layers.integer_settings)
    elif packing in _AS_GPTQ:
        join_gptq_modules(parts, layers.integer_settings, _AS_GPTQ[packing])


class _Layers:
    """Each module's settings. A key of `extra_config` is a module's name, or else a pattern that
    is searched for in it."""

    def __init__(self, parts: Parts, settings: Settings) -> None:
        self._parts, self._settings = parts, settings
        extra = settings.section(settings.common, "extra_config")
        sections = {key: settings.section(extra, key) for key in extra}
        # The tensors themselves show which modules are not quantized.
        self._extra = {key: own for key, own in sections.items() if own.get("bits") not in (16, 32)}
        modules = {key.rpartition(".")[0] for key in parts.tensors}
        self._patterns = [
            (settings.pattern(key, "the `extra_config` rule", is_anchored=False), own)
            for key, own in reversed(self._extra.items())
            if key not in modules
        ]

    def integer_settings(self, module: str) -> Mapping[str, Any]:
        own = self._of(module)
        if text_of(own.get("data_type") or "int") not in ("int", "int_sym", "int_asym"):
            raise self._parts.unsupported(f"data_type={str(own['data_type'])[:40]} for {module}")
        # Those modules have a layout of their own, whatever the packing_format says.
        if (act_bits := own.get("act_bits")) not in (None, 16, 32):
            raise self._parts.unsupported(f"integers with act_bits={str(act_bits)[:20]}")
        return own

    def float_schemes(self, module: str) -> Sequence[Scheme]:
        own = self._of(module)
        data_type, bits = own.get("data_type"), own.get("bits")
        if text_of(data_type) not in _FLOAT_TYPES or bits not in (4, 8):
            setting = f"data_type={str(data_type)[:40]} and bits={str(bits)[:20]}"
            raise self._parts.unsupported(f"{setting} for {module}")
        return [Scheme(True, int(bits), self._tile(own.get("group_size")))]

    def _tile(self, size: Any) -> Tile:
        if is_pair(size):
            return size[0], size[1]
        if type(size) is not int or size < -1:
            raise self._parts.unsupported(f"group_size={repr(size)[:40]}")
        return {0: BY_TENSOR, -1: BY_ROW}.get(size, (1, size))

    def _of(self, module: str) -> Mapping[str, Any]:
        if (own := self._extra.get(module)) is None:
            own = next((each for matches, each in self._patterns if matches(module)), {})
        return self._settings.overridden(own, f" for {module} (in `extra_config`)")
