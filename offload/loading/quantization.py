"""What `quantize=` or a BitsAndBytesConfig asks for."""

from dataclasses import dataclass, field
from typing import Any

from offload.base.errors import UsageError
from offload.formats.encodings import QUANT_TYPES, QuantType

_METHODS = ("fp12", "q8_0", "q4_k", "q2_k", "nf4")
_BITSANDBYTES = ("NF4", "FP4", "INT8")


@dataclass(frozen=True)
class Quantization:
    """The quant types to convert a model's matrices to, and the modules to leave alone."""

    quant_type: QuantType
    for_rare_experts: QuantType | None = None
    skipped: tuple[str, ...] = ()  # the names of modules that stay as stored
    # Which experts are rare, by the path of their module. Left out, an expert profile decides.
    rare_experts: dict[str, list[bool]] | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        quant_types = self.quant_type, self.for_rare_experts
        return "+".join(each.name.lower() for each in quant_types if each)

    @property
    def changes_values(self) -> bool:
        return bool(self.for_rare_experts) or not self.quant_type.keeps_bf16

    def for_matrix(self, columns: int, is_rare: bool = False) -> QuantType | None:
        """Returns a quant type whose blocks divide the row, or None to leave it as stored."""
        wanted = self.for_rare_experts if is_rare and self.for_rare_experts else self.quant_type
        options = [wanted, QUANT_TYPES["Q4_1"]] if wanted.name.endswith("_K") else [wanted]
        fitting = (each for each in options if columns % each.block == 0 or each.name == "INT8")
        return next(fitting, None)

    def for_vocabulary(self, columns: int) -> QuantType | None:
        """The head and the embeddings lose most, so they get 8 bits, or stay as stored."""
        if self.quant_type.keeps_bf16:
            return self.for_matrix(columns)
        is_left = self.quant_type.name in _BITSANDBYTES or columns % QUANT_TYPES["Q8_0"].block
        return None if is_left else QUANT_TYPES["Q8_0"]


def parse_quantization(quantize: Any, config: Any) -> Quantization | None:
    if quantize is not None and config is not None:
        raise UsageError("Give either `quantize` or `quantization_config`, not both.")
    if config is not None:
        return _from_bitsandbytes(config)
    if quantize is None:
        return None
    names = quantize.lower().replace(" ", "").split("+") if isinstance(quantize, str) else []
    if not 0 < len(names) < 3 or not set(names) <= set(_METHODS):
        raise UsageError(
            f"quantize={quantize!r} is not one of {', '.join(_METHODS)}, or two of them, as in "
            "q8_0+q4_k, of which the second is for rarely used experts."
        )
    first, *rare = (QUANT_TYPES[name.upper()] for name in names)
    if rare and rare[0].itemsize >= first.itemsize:
        raise UsageError(f"In quantize={quantize!r}, the second must have fewer bits.")
    return Quantization(first, next(iter(rare), None))


def _from_bitsandbytes(config: Any) -> Quantization | None:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, dict) or not {"load_in_4bit", "load_in_8bit"} & settings.keys():
        raise UsageError(
            f"quantization_config takes a BitsAndBytesConfig, not a {type(config).__name__}. A "
            "checkpoint that is already quantized needs none."
        )
    kind = str(settings.get("bnb_4bit_quant_type", "fp4")).upper()
    if not (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        return None
    if kind not in _BITSANDBYTES[:2]:
        raise UsageError(f"bnb_4bit_quant_type is nf4 or fp4, not {kind.lower()!r}.")
    skipped = tuple(settings.get("llm_int8_skip_modules") or ())
    name = kind if settings.get("load_in_4bit") else "INT8"
    return Quantization(QUANT_TYPES[name], skipped=skipped)
