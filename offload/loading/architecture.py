"""From a checkpoint's config.json to a transformers config, class and dtype."""

import copy
import difflib
import json
from collections import Counter
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from offload.base.errors import CheckpointError, UsageError
from offload.config import DECLARED
from offload.formats.encodings import QuantType
from offload.integrations.model_classes import class_chosen_by, is_auto_class
from offload.loading.failures import failing_as
from offload.storage.checkpoint import Checkpoint
from offload.storage.folder import Folder

_AUTO_CLASSES = (
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
    "AutoModelForImageTextToText",
    "AutoModelForCausalLM",
    "AutoModel",
)
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), torch.float16),
    **dict.fromkeys(("float64", "double"), torch.float64),
}


def override(given: Any, overrides: dict[str, Any]) -> Any:
    """Returns a copy of the config with these settings, each of which it must already have."""
    config = copy.deepcopy(given)
    if not isinstance(config, PreTrainedConfig):
        raise UsageError(
            "`config` must be a transformers config, or the name of a model that has one."
        )
    for name, value in _with_agreeing_labels(overrides).items():
        if name.startswith("_") or not hasattr(config, name):
            close = difflib.get_close_matches(name, [*DECLARED, *vars(config)], 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise UsageError(f"{name!r} is not an option of offload or of this model.{hint}")
        setattr(config, name, value)
    return config


def _with_agreeing_labels(overrides: dict[str, Any]) -> dict[str, Any]:
    """Setting `num_labels` renames all labels unless it is their number, so it must come first."""
    count, names = overrides.get("num_labels"), overrides.get("id2label")
    if count is not None and (type(count) is bool or not isinstance(count, Integral) or count < 1):
        raise UsageError(f"num_labels must be a positive whole number, not {count!r}.")
    if not names:
        return overrides
    if not (isinstance(names, Mapping) and all(str(each).isdecimal() for each in names)):
        raise UsageError("id2label must map the labels' numbers to their names.")
    if count not in (None, len(names)):
        raise UsageError(f"num_labels is {count}, and id2label has {len(names)} labels.")
    names = {int(number): name for number, name in names.items()}
    numbers = {name: number for number, name in names.items()}
    return {"num_labels": len(names), "label2id": numbers} | overrides | {"id2label": names}


def take_quantization(config: Any) -> Any:
    """Removes and returns its quantization_config, on which transformers would swap modules."""
    configs = config, config.get_text_config(decoder=True)
    outer, inner = [vars(each).pop("quantization_config", None) for each in configs]
    settings = outer or inner
    return settings.to_dict() if hasattr(settings, "to_dict") else settings


def parse_config(folder: Folder, trusts_code: bool) -> Any:
    if (path := folder.fetch("config.json")) is None:
        if folder.fetch("adapter_config.json"):
            raise CheckpointError(f"{folder.name} is an adapter. Load its base model instead.")
        raise folder.missing("config.json")
    with failing_as(f"{path} is not a usable config"):
        settings = json.loads(path.read_bytes())
        model_type = settings.get("model_type")
        has_code = "AutoConfig" in settings.get("auto_map", {})
        if has_code and trusts_code:
            source, options = folder.source()
            return AutoConfig.from_pretrained(source, trust_remote_code=True, **options)
        if model_type in transformers.CONFIG_MAPPING:
            # transformers cannot read the byte-order mark that some Windows editors write.
            if json.detect_encoding(path.read_bytes()) != "utf-8":
                return transformers.CONFIG_MAPPING[model_type].from_dict(settings)
            return AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    if has_code:
        raise _needs_trust(folder)
    raise CheckpointError(
        f"{folder.name} has the architecture {model_type!r}, which transformers "
        f"{transformers.__version__} does not know. A newer transformers may."
    )


def resolve_class(folder: Folder, config: Any, asked: Any, trusts_code: bool) -> tuple[Any, Any]:
    """Returns the model class and the config that it takes. `asked` is a model or Auto class."""
    if isinstance(asked, type) and issubclass(asked, PreTrainedModel):
        return asked, _config_for(asked, config) or config
    if asked is not None and not is_auto_class(asked):
        raise UsageError("`model_class` must be a transformers model class or Auto class.")
    named = next(iter(config.architectures or ()), "") if asked is None else ""
    autos = _AUTO_CLASSES if asked is None else (asked.__name__,)

    remote = getattr(config, "auto_map", None) or {}
    references = [each for each in remote.values() if named and str(each).endswith(f".{named}")]
    references += [remote[auto] for auto in autos if auto in remote]
    if references and trusts_code:
        source, options = folder.source()
        with failing_as(f"The code of {folder.name} failed"):
            found = get_class_from_dynamic_module(references[0], source, **options)
        found.register_for_auto_class(next(k for k, v in remote.items() if v == references[0]))
        return add_generation_mixin_to_remote_model(found), config

    chosen = (class_chosen_by(getattr(transformers, auto, asked), config) for auto in autos)
    mapped = [each for each in chosen if each]
    found = getattr(transformers, named, None) if named.isidentifier() else None
    is_model = isinstance(found, type) and issubclass(found, PreTrainedModel)
    if is_model and (found in mapped or _config_for(found, config) is not None):
        mapped.insert(0, found)
    if mapped:
        return mapped[0], _config_for(mapped[0], config) or config
    if references:
        raise _needs_trust(folder)
    raise CheckpointError(f"transformers has no {named or autos[-1]} for {config.model_type!r}.")


def _config_for(model_class: Any, config: Any) -> Any:
    wanted = model_class.config_class or PreTrainedConfig
    children = (getattr(config, name, None) for name in config.sub_configs)
    return next((each for each in (config, *children) if isinstance(each, wanted)), None)


def _needs_trust(folder: Folder) -> CheckpointError:
    return CheckpointError(
        f"{folder.name} runs its own Python code. If you trust it, pass trust_remote_code=True "
        "(--trust-remote-code)."
    )


def read_generation_config(folder: Folder) -> Any:
    """Without a generation_config.json, it comes from config.json and its nested text config."""
    own = folder.fetch("generation_config.json")
    if (path := own or folder.fetch("config.json")) is None:
        return None
    with failing_as(f"{path} is not a usable config", OSError, ValueError, TypeError):
        settings = json.loads(path.read_bytes())
        if own:
            return GenerationConfig.from_dict(settings)
        return GenerationConfig.from_model_config(dict(settings))


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    if (found := _DTYPES.get(str(dtype).lower().removeprefix("torch."))) is None:
        raise UsageError(f"dtype={dtype} is not one of auto, float32, bfloat16 and float16.")
    return found


def stored_dtype(checkpoint: Checkpoint, config: Any) -> torch.dtype:
    """Returns the floating-point dtype that most of the bytes have.

    A model of which only some weights were trained has those in float32, and its config says so.
    It counts as float32, because computing in 16 bits would round the training away.
    """
    encodings = {tensor.encoding for tensor in checkpoint.tensors.values()}
    is_packed = any(isinstance(each, QuantType) for each in encodings)
    if config.dtype in (torch.float32, "float32") and torch.float32 in encodings and not is_packed:
        return torch.float32
    sizes: Counter[torch.dtype] = Counter()
    for tensor in checkpoint.tensors.values():
        # Packed weights are coarser than any dtype.
        dtype = torch.bfloat16 if isinstance(tensor.encoding, QuantType) else tensor.encoding
        if dtype.is_floating_point:
            sizes[dtype] += tensor.extent.length
    return sizes.most_common(1)[0][0] if sizes else torch.float32


def fastest_dtype(stored: torch.dtype, has_bf16: bool, has_float16: bool = False) -> torch.dtype:
    """Returns the fastest dtype for activations that is no coarser than the checkpoint's."""
    if (stored is torch.bfloat16 and has_bf16) or (stored is torch.float16 and has_float16):
        return stored
    return torch.promote_types(stored, torch.float32)
