"""`save_pretrained` that streams the weights. The stock one would read a whole shard at once."""

import json
import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import convert_file_size_to_int

from offload.base.errors import OffloadError, UsageError
from offload.base.folders import require_space
from offload.base.native import bytes_at
from offload.base.privacy import is_any_private, make_private
from offload.base.staging import move_in, publishing_in, staging_in
from offload.engine.precision import Tensors, read_in_slices, rounded_to, without_loss
from offload.integrations.model_facts import unsaved_keys
from offload.integrations.quiet import quiet_transformers
from offload.layers.adapters import adapters_of
from offload.machine.system import trim_heap
from offload.storage.safetensors_format import encode_header
from offload.tensor.context import TensorContext

_CONFIGS = ("config.json", "adapter_config.json")


def save_pretrained(
    model: Any,
    context: TensorContext,
    stored_dtype: torch.dtype | None,
    save_directory: str | os.PathLike[str],
    *,
    is_main_process: bool = True,
    state_dict: Tensors | None = None,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    save_original_format: bool = True,
    push_to_hub: bool = False,
    dtype: torch.dtype | None = None,
    is_private: bool = False,
    **others: Any,
) -> None:
    """With `stored_dtype`, weights are saved in the checkpoint's dtype, not in the model's.
    Those that have changed keep all of their precision, unless `dtype` asks to round them.
    With `is_private`, only their owner can read the files."""
    if push_to_hub:
        raise UsageError("Call model.push_to_hub(repo_id) instead of passing push_to_hub=True.")
    configs = getattr(model, "peft_config", {}).values()
    if adapters_of(model) or any(each.inference_mode for each in configs):
        raise UsageError(
            "This model has an adapter, whose layers a plain checkpoint cannot hold. To save the "
            "two as one model, use `offload merge`."
        )
    if not is_main_process:
        return
    folder = Path(save_directory).expanduser()
    tensors = _without_ties(model, model.state_dict() if state_dict is None else state_dict)
    if dtype is None:
        tensors, dtype = without_loss(model, tensors, stored_dtype)
    else:
        tensors = rounded_to(dtype, tensors)
    if save_original_format:
        with context.recording():
            tensors = revert_weight_conversion(model, tensors)
    infix = f".{variant}" if variant else ""
    try:
        needed = sum(tensor.nbytes for tensor in tensors.values())
        with staging_in(folder) as staging:  # This frees the space that a killed save took.
            require_space(folder, needed, "Saving the model", "choose another folder")
            _write_configs(model, staging, dtype, others)
            _write_shards(tensors, staging, infix, convert_file_size_to_int(max_shard_size))
            publish(staging, folder, is_private, infix)
    except OSError as error:
        reason = error.strerror or error
        raise OffloadError(f"Cannot save the model in {folder}: {reason}.") from error


def save_without_weights(model: Any, context: TensorContext, folder: Path) -> None:
    """Takes every step of `save_pretrained` that reads no weight, to find out whether it works."""
    with context.recording():
        encode_header(revert_weight_conversion(model, _without_ties(model, model.state_dict())))
    _write_configs(model, folder, model.dtype, {})


def write_generation_config(config: Any, folder: Path) -> None:
    """transformers refuses to save settings that it loads without complaint, such as a temperature
    without do_sample. Published models have them, so only what would not load is refused here."""
    with quiet_transformers():
        config.validate(strict=False)
    settings = json.loads(config.to_json_string(use_diff=True))
    settings.pop("compile_config", None)
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def slices_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yields a tensor's bytes in order, a little at a time. Each is valid until the next."""
    if tensor.nbytes:
        for _, values in read_in_slices(tensor):
            values = values.contiguous()
            yield bytes_at(values.data_ptr(), values.nbytes)


def publish(staging: Path, folder: Path, is_private: bool, infix: str = "") -> None:
    """Moves the staged files in, and removes the weights that they replace.

    One rename or one removal switches from the old weights to the new, so a kill leaves either
    set whole. A folder that had no config gets it last, since that makes it look like a model.
    The files are private with `is_private`, or if the weights that they replace were.
    """
    index = f"model.safetensors.index{infix}.json"
    weights = re.compile(rf"model{re.escape(infix)}(-\d+-of-\d+)?\.safetensors|{re.escape(index)}")

    def rank(name: str) -> int:
        if name in _CONFIGS and not (folder / name).exists():
            return 2
        return int(name in (index, f"model{infix}.safetensors", "adapter_model.safetensors"))

    for name in _files_in(staging):
        with (staging / name).open("rb") as file:
            os.fsync(file.fileno())
    with publishing_in(folder):
        if (staging / index).exists():
            _avoid_taken_shard_names(staging / index, folder)
        names, old = _files_in(staging), []
        if any(map(weights.fullmatch, names)):  # An adapter replaces no model.
            old = [path for path in folder.iterdir() if weights.fullmatch(path.name)]
        is_private = is_private or is_any_private(old)
        for name in names:
            if is_private or is_any_private([folder / name]):
                make_private(staging / name)
        move_in(staging, folder, sorted(names, key=rank))
        for path in sorted(old, key=lambda each: "-of-" in each.name):
            if path.name not in names:
                path.unlink()


def _files_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _avoid_taken_shard_names(index_path: Path, folder: Path) -> None:
    """Pads the shards' total with more zeros, until none would replace a shard of the old model."""
    index = json.loads(index_path.read_bytes())
    shards = set(index["weight_map"].values())
    for zeros in count():
        renamed = {name: name.replace("-of-", "-of-" + "0" * zeros) for name in shards}
        if not any((folder / name).exists() for name in renamed.values()):
            break
    for old, new in renamed.items():
        index_path.with_name(old).rename(index_path.with_name(new))
    index["weight_map"] = {key: renamed[name] for key, name in index["weight_map"].items()}
    with index_path.open("w") as output:
        json.dump(index, output, indent=2)
        output.flush()
        os.fsync(output.fileno())


def _without_ties(model: Any, tensors: Tensors) -> Tensors:
    own = model.state_dict(keep_vars=True)
    dropped = unsaved_keys(model)
    for target, source in model.all_tied_weights_keys.items():
        if source in tensors and source not in dropped and own.get(target) is own.get(source):
            dropped.add(target)
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}


def _write_configs(model: Any, folder: Path, dtype: torch.dtype, options: Any) -> None:
    generation_config = getattr(model, "generation_config", None)
    try:
        model.generation_config = GenerationConfig()
        with quiet_transformers():
            type(model).save_pretrained(
                model, folder, state_dict={}, save_original_format=False, **options
            )
    finally:
        model.generation_config = generation_config
    if model.can_generate():
        write_generation_config(generation_config, folder)
    (folder / "model.safetensors").unlink(missing_ok=True)
    path, name = folder / "config.json", str(dtype).removeprefix("torch.")
    config = json.loads(
        path.read_bytes(), object_hook=lambda d: d | {"dtype": name} if "dtype" in d else d
    )
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _write_shards(tensors: Tensors, folder: Path, infix: str, most: int) -> None:
    shards: list[Tensors] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if shards[-1] and used + tensor.nbytes > most:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    shard_of: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        filename = f"model{infix}{suffix}.safetensors"
        shard_of |= dict.fromkeys(shard, filename)
        # Widest elements first, so that every tensor is aligned.
        shard = dict(sorted(shard.items(), key=lambda item: -item[1].itemsize))
        with (folder / filename).open("wb") as output:
            output.write(encode_header(shard))
            for tensor in shard.values():
                output.writelines(slices_of(tensor))
                trim_heap()  # Slices of many sizes fragment it, past a small budget.
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": total}, "weight_map": shard_of}
        (folder / f"model.safetensors.index{infix}.json").write_text(json.dumps(index, indent=2))
