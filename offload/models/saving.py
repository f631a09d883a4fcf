"""`save_pretrained` that streams the weights. The stock one would read a whole shard at once."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import convert_file_size_to_int

from offload.base.device import CPU
from offload.base.errors import OffloadError, UsageError
from offload.base.folders import require_space
from offload.base.native import bytes_at
from offload.base.sizes import MIB
from offload.models.handle import Handle
from offload.models.skeleton import quiet_transformers
from offload.models.store import Store
from offload.storage.safetensors_format import encode_header

_SLICE_BYTES = MIB


def save_pretrained(
    model: Any,
    store: Store,
    stored_dtype: torch.dtype | None,
    save_directory: str | os.PathLike[str],
    *,
    is_main_process: bool = True,
    state_dict: dict[str, torch.Tensor] | None = None,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    save_original_format: bool = True,
    push_to_hub: bool = False,
    dtype: torch.dtype | None = None,
    **others: Any,
) -> None:
    """With `stored_dtype`, weights are saved as they were stored, not in the model's dtype.
    With `dtype`, they are all rounded to that."""
    if push_to_hub:
        raise UsageError("Call model.push_to_hub(repo_id) instead of passing push_to_hub=True.")
    if not is_main_process:
        return
    folder = Path(save_directory).expanduser()
    tensors = _without_ties(model, model.state_dict() if state_dict is None else state_dict)
    if dtype is not None:
        with store.recording():
            tensors = {n: t.to(dtype) if t.is_floating_point() else t for n, t in tensors.items()}
        stored_dtype = dtype
    elif stored_dtype is not None:
        tensors = {name: _as_stored(tensor, stored_dtype) for name, tensor in tensors.items()}
    if save_original_format:
        with store.recording():
            tensors = revert_weight_conversion(model, tensors)
    infix = f".{variant}" if variant else ""
    try:
        needed = sum(tensor.nbytes for tensor in tensors.values())
        require_space(folder, needed, "Saving the model", "choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        # Nothing that is already there is touched until every new file is whole.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
            _write_configs(model, Path(staging), stored_dtype, others)
            _write_shards(tensors, Path(staging), infix, convert_file_size_to_int(max_shard_size))
            _publish(Path(staging), folder, infix)
    except OSError as error:
        raise OffloadError(f"Cannot save the model in {folder}: {error.strerror}.") from error


def slices_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in order, a little at a time. Each is valid until the next is taken."""
    if tensor.nbytes > _SLICE_BYTES and (not isinstance(tensor, Handle) or _is_sliceable(tensor)):
        rows = max(1, len(tensor) * _SLICE_BYTES // tensor.nbytes)
        for part in tensor.split(rows) if len(tensor) > 1 else [tensor[0]]:
            yield from slices_of(part)
    elif tensor.nbytes:
        values = tensor.read(CPU) if isinstance(tensor, Handle) else tensor.detach().to(CPU)
        values = values.contiguous()
        yield bytes_at(values.data_ptr(), values.nbytes)


def _is_sliceable(handle: Handle) -> bool:
    """A slice of a recipe or of a transposed weight would cost as much as the whole."""
    is_by_rows = handle.view_of.stride[0] == max(handle.view_of.stride)
    return is_by_rows and bool(handle.contents.weight or handle.contents.pages)


def _without_ties(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    own = model.state_dict(keep_vars=True)
    dropped = set(model._keys_to_ignore_on_save or ())
    for target, source in model.all_tied_weights_keys.items():
        if source in tensors and source not in dropped and own.get(target) is own.get(source):
            dropped.add(target)
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}


def _as_stored(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(tensor, Handle):
        weight = tensor.contents.weight
        return tensor if weight is None else tensor.to(dtype if weight.is_packed else weight.dtype)
    if tensor.is_floating_point() and torch.equal(tensor.to(dtype).to(tensor.dtype), tensor):
        return tensor.to(dtype)
    return tensor


def _write_configs(model: Any, folder: Path, dtype: torch.dtype | None, options: Any) -> None:
    with quiet_transformers():
        type(model).save_pretrained(
            model, folder, state_dict={}, save_original_format=False, **options
        )
    (folder / "model.safetensors").unlink(missing_ok=True)
    if dtype is not None:
        path = folder / "config.json"
        name = str(dtype).removeprefix("torch.")
        config = json.loads(
            path.read_bytes(), object_hook=lambda d: d | {"dtype": name} if "dtype" in d else d
        )
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _write_shards(tensors: dict[str, torch.Tensor], folder: Path, infix: str, most: int) -> None:
    shards: list[dict[str, torch.Tensor]] = [{}]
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
            output.flush()
            os.fsync(output.fileno())
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": total}, "weight_map": shard_of}
        (folder / f"model.safetensors.index{infix}.json").write_text(json.dumps(index, indent=2))


def _publish(staging: Path, folder: Path, infix: str) -> None:
    """Moves the files in, the index last, and removes the weights that they replace."""
    new = sorted((path.name for path in staging.iterdir()), key=lambda name: ".index" in name)
    for name in new:
        (staging / name).replace(folder / name)
    infix = re.escape(infix)
    weights = rf"model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    for path in folder.iterdir():
        if re.fullmatch(weights, path.name) and path.name not in new:
            path.unlink()
