"""Settings of the models whose sliding-window layers rotate otherwise than their other layers."""

from collections.abc import Callable

from offload.loading.gguf.families.family import Allowed, Setting
from offload.loading.gguf.families.settings import windowed
from offload.loading.gguf.metadata import Metadata

_WINDOW = "attention.sliding_window"


def rotary_base(m: Metadata) -> float:
    return float(m.get("rope.freq_base", 10000))


def has_window(m: Metadata, is_first_full: bool = False) -> list[bool]:
    """Whether each layer has a window. Unless the file says otherwise, three in four have one."""
    key = f"{_WINDOW}_pattern"
    if not is_first_full or isinstance(m.get(key), list) or not m.get(_WINDOW):
        return windowed(m, 4)
    period = m.get(key, 4)
    return [period == 0 or layer % period != 0 for layer in range(m.layers)]


def layer_kinds(
    is_first_full: bool = False, sliding: str = "sliding_attention", full: str = "full_attention"
) -> Callable[[Metadata], list[str]]:
    return lambda m: [sliding if each else full for each in has_window(m, is_first_full)]


def where(m: Metadata, key: str, is_sliding: bool) -> int:
    """Returns the value that a key has in the layers with a window, or in those without one."""
    return m.uniform(key, [n for n, each in enumerate(has_window(m)) if each is is_sliding])


def _required_window(m: Metadata) -> int:
    if not m[_WINDOW]:
        raise m.refusal(f"{m.architecture}.{_WINDOW}")
    return m[_WINDOW]


# Only the layers with a window rotate, so a file without one would describe another model.
ROTATING_WINDOWS: dict[str, Setting] = {
    "layer_types": layer_kinds(),
    "sliding_window": _required_window,
}
ONLY_WINDOWS_ROTATE: dict[str, Allowed] = {"attention.rope_pattern": lambda m: (has_window(m),)}
# These models' configs give YaRN's whole scale, which the converter passes on.
STATED_YARN_SCALE: dict[str, Setting] = {"attention_factor": "rope.scaling.yarn_attn_factor"}
