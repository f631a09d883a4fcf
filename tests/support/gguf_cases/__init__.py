"""Tiny models for llama.cpp's converter. The modules here have tables, `CASES`, of those that need
more than their type's shrunk default config."""

import importlib
import lzma
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
import transformers
from support.causal_lms import OVERRIDES, small_settings
from support.tiny import tiny_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CASE_SAMPLES = Path(__file__).parents[2] / "loading/gguf/samples/cases"
_MOST_PARAMETERS = 30 * 10**6
# Defaults would hide a setting that is lost on its way through the file.
_UNUSUAL = dict.fromkeys(
    ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"), 2e-3
)
_ROTARY_BASE = 700.0


@dataclass(frozen=True)
class Case:
    """One tiny model. A case that is named for a model type stands for that type in the count."""

    settings: dict = field(default_factory=dict)
    model_type: str | None = None  # if it is not the case's name
    model_class: str | None = None  # if transformers' auto classes do not find it
    published: dict = field(default_factory=dict)  # entries of config.json, as publishers have them
    publish: Callable[[Path], None] | None = None  # edits the saved checkpoint likewise
    flags: tuple[str, ...] = ()  # of the converter
    adjust: Callable[[torch.nn.Module], None] | None = None  # for weights that are not free


def windows(pattern):
    """The settings for layers that are sliding or full, by their initials."""
    kinds = [{"s": "sliding_attention", "f": "full_attention"}[each] for each in pattern]
    return {"num_hidden_layers": len(kinds), "layer_types": kinds}


def rotary(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": _ROTARY_BASE} | parameters}


def yarn(**parameters):
    stretch = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    return rotary(**stretch, **parameters) | {"max_position_embeddings": 256}


def sections(**settings):
    """The settings of a vision model whose text model has three rotary axes."""
    return {"text_config": rotary(mrope_section=[2, 3, 3]) | settings}


def modules():
    names = (f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__))
    return [*map(importlib.import_module, names)]


@cache
def cases():
    found = {}
    for module in modules():
        own = getattr(module, "CASES", {})
        assert not found.keys() & own.keys(), found.keys() & own.keys()
        found |= own
    return found


def case_of(name):
    return cases().get(name, Case())


def case_config(name):
    case = case_of(name)
    model_type = case.model_type or name
    return tiny_config(model_type, _refine, **OVERRIDES.get(model_type, {}) | case.settings)


def case_model(name):
    case, config = case_of(name), case_config(name)
    if case.model_class:
        build = getattr(transformers, case.model_class)
    elif config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        build = transformers.AutoModelForCausalLM.from_config
    else:
        build = transformers.AutoModelForImageTextToText.from_config
    with torch.device("meta"):
        sizes = {key: each.numel() for key, each in build(config).named_parameters()}
    if sum(sizes.values()) > _MOST_PARAMETERS:
        raise ValueError(f"It is not tiny: {max(sizes, key=sizes.get)} has {max(sizes.values())}.")
    torch.manual_seed(0)
    model = build(config).float()
    learned = dict(model.named_parameters())
    constants = {
        key: each
        for key, each in model.named_buffers()
        if key in model.state_dict() and each.is_floating_point() and each.unique().numel() == 1
    }
    fill_by_name({k: each for k, each in (learned | constants).items() if each.is_floating_point()})
    for key, table in model.named_buffers():
        if key.endswith("tid2eid"):  # DeepSeek-V4's experts for each token
            places = torch.arange(len(table))[:, None] * 3 + torch.arange(table.shape[1])
            table.copy_(places % config.num_local_experts)
    model.eval().requires_grad_(False)
    if case.adjust:
        case.adjust(model)
    return model


def write_sample(name, path):
    CASE_SAMPLES.mkdir(exist_ok=True)
    (CASE_SAMPLES / f"{name}.gguf.xz").write_bytes(lzma.compress(path.read_bytes()))


def case_sample(folder, name):
    path = folder / f"{name}.gguf"
    path.write_bytes(lzma.decompress((CASE_SAMPLES / f"{path.name}.xz").read_bytes()))
    return path


def fill_by_name(tensors):
    """Gives weights that depend only on their names, so a sample needs no checkpoint beside it.
    They take few values, so the samples compress well."""
    for key, tensor in tensors.items():
        places = torch.arange(tensor.numel()) + zlib.crc32(key.encode()) % 10007
        steps = (places * places * 31 + places * 17) % 10007 % 7 - 3
        is_scale = any(word in key for word in ("norm", "ln_", "scal"))
        tensor.data = (steps / 16 + is_scale).view(tensor.shape)


def _refine(config):
    defaults = config.to_dict()
    settings = small_settings(config) | {n: v for n, v in _UNUSUAL.items() if n in defaults}
    rope = defaults.get("rope_parameters") or {}
    if rope.get("rope_type") == "default":
        settings["rope_parameters"] = rope | {"rope_theta": _ROTARY_BASE}
    return settings


@torch.no_grad()
def answers(model, ids, steps=3):
    """Returns the logits of a prompt, and then those of its last tokens one by one from a cache."""
    whole = model(ids).logits[0]
    forced = ids[0, -steps:].tolist()
    output = model.generate(
        ids[:, :-steps],
        attention_mask=torch.ones_like(ids[:, :-steps]),
        prefix_allowed_tokens_fn=lambda _, sofar: [forced[len(sofar) - ids.shape[1]]],
        **{"max_new_tokens": steps, "do_sample": False, "use_cache": True},
        **{"output_logits": True, "return_dict_in_generate": True},
    )
    return torch.cat([whole, *output.logits])
