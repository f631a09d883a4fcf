"""Finds a model's files by its name, and reads where each tensor lies in them."""

import hashlib
import itertools
import json
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from offload.base.errors import CheckpointError, UsageError, one_line
from offload.base.privacy import is_any_private
from offload.base.sizes import format_size
from offload.storage import safetensors_format, torch_format
from offload.storage.files import File, LocalFile, StoredTensor
from offload.storage.folder import Folder
from offload.storage.gguf_format import MAGIC
from offload.storage.hub import HubOptions, Repository
from offload.storage.hub_cache import snapshot_if_cached
from offload.storage.hub_client import stays_inside
from offload.storage.ollama_store import MODEL_FILE, PREFIX, OllamaModel

_LFS_POINTER = b"version https://git-lfs"
_SAMPLED_TENSORS, _SAMPLED_BYTES = 32, 4096
_SAMPLED_OF_A_KIND, _SAMPLED_VALUES = 4, 1024
_PLAIN_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".index.json")


@dataclass(frozen=True)
class Checkpoint:
    """A model's open weight files, and the place of each tensor in them."""

    folder: Folder
    files: list[File]
    tensors: dict[str, StoredTensor]
    metadata: dict[str, Any] = field(default_factory=dict)  # the keys of a GGUF file

    @property
    def local_files(self) -> list[LocalFile]:
        return [file for file in self.files if isinstance(file, LocalFile)]

    @property
    def is_local(self) -> bool:
        return len(self.local_files) == len(self.files)

    @property
    def is_private(self) -> bool:
        """Whether other users are kept from reading the weights."""
        return is_any_private(file.path for file in self.local_files)

    def fingerprint(self) -> str:
        """Returns a hash of a sample of the matrices, which sharding and moving do not change."""
        extents = [each.extent for _, each in sorted(self.tensors.items()) if len(each.shape) > 1]
        digest = hashlib.sha256(repr([extent.length for extent in extents]).encode())
        for file, offset, length in extents[:: -(-len(extents) // _SAMPLED_TENSORS) | 1]:
            digest.update(file.read(offset, min(length, _SAMPLED_BYTES)))
        return digest.hexdigest()[:16]

    def digest_of_values(self) -> str:
        """Returns a hash of a sample of every kind of matrix, rounded to bfloat16. It stays the
        same when the weights are saved in a wider dtype, or with a copy of a tied one."""
        kinds = defaultdict(list)
        for name in sorted(self.tensors, key=lambda name: (len(name), name)):
            tensor = self.tensors[name]
            if len(tensor.shape) > 1 and tensor.extent.length:
                kinds[re.sub(r"\b\d+\b", "", name)].append(tensor)
        samples = {
            _first_values(each[step * (len(each) - 1) // (_SAMPLED_OF_A_KIND - 1)])
            for each in kinds.values()
            for step in range(_SAMPLED_OF_A_KIND if len(each) > 1 else 1)
        }
        return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:16]

    def close(self) -> None:
        for file in self.local_files:
            file.close()


def _first_values(tensor: StoredTensor) -> bytes:
    """Returns a tensor's first values as bfloat16, or as they are stored if it is quantized."""
    (file, offset, length), dtype = tensor.extent, tensor.encoding
    if not (isinstance(dtype, torch.dtype) and dtype in _PLAIN_FLOATS):
        return bytes(file.read(offset, min(length, _SAMPLED_BYTES)))
    stored = bytearray(file.read(offset, min(length, _SAMPLED_VALUES * dtype.itemsize)))
    return torch.frombuffer(stored, dtype=dtype).bfloat16().view(torch.uint8).numpy().tobytes()


class Located(NamedTuple):
    """The folder that a model's name leads to, and what else the name says."""

    folder: Folder
    filename: str | None = None  # the file of weights, if one was named
    gguf: str | None = None  # the GGUF file, if one was named
    tag: str | None = None  # the tag that chooses a GGUF file, as in name:Q4_K_M


@dataclass(frozen=True)
class LocatedName:
    """A name that has been looked up. It stands wherever a name does, and spares the requests."""

    name: str
    located: Located

    def __fspath__(self) -> str:
        return self.name


def locate(model: str | os.PathLike[str], options: HubOptions) -> Located:
    if isinstance(model, LocatedName):
        return model.located
    if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
        raise UsageError(
            f"Name a Hub model or a folder, not {type(model).__name__ if model else repr(model)}. "
            "For a module that is already built, use offload.wrap."
        )
    path, is_gguf = Path(os.path.expanduser(name)), name.lower().endswith(".gguf")
    if os.path.isfile(path):
        folder = Folder(name, path.parent.absolute())
        if is_gguf or LocalFile(path).read(0, 4) == MAGIC:
            return Located(folder, gguf=path.name)
        # A named shard stands for its whole checkpoint.
        is_whole = path.name.endswith(_WEIGHT_SUFFIXES) and "-of-" not in path.name
        return Located(folder, path.name if is_whole else None)
    if os.path.isdir(path):
        path = snapshot_if_cached(path, options.revision or "main")
        return Located(Folder(name, (path / options.subfolder).absolute()))
    if name.startswith(PREFIX):
        return Located(OllamaModel(name), gguf=MODEL_FILE)
    untagged, _, tag = name.rpartition(":")
    if untagged and re.fullmatch(r"[\w.-]+", tag):
        return locate(untagged, options)._replace(tag=tag)
    if is_gguf:
        *owner, inside = name.split("/", 2)
        if len(owner) < 2 or os.path.isdir(owner[0]) or not _is_hub_id("/".join(owner)):
            raise Folder(name, path.parent.absolute()).missing(path.name)
        return Located(Repository("/".join(owner), options), gguf=inside)
    if not _is_hub_id(name):
        raise CheckpointError(f"There is no folder {name}, and it is not a Hub id.")
    return Located(Repository(name, options))


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def require_inside(folder: Folder, name: object) -> None:
    if not isinstance(name, str) or not stays_inside(name):
        raise CheckpointError(f"{name!r} is not a file in the folder of {folder.name}.")


def weight_filenames(variant: str | None, use_safetensors: bool | None) -> list[str]:
    """Returns the files that transformers would look for, in its order."""
    infix = f".{variant}" if variant else ""
    safetensors = [f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"]
    pickled = [f"pytorch_model{infix}.bin", f"pytorch_model.bin.index{infix}.json"]
    return {None: safetensors + pickled, True: safetensors, False: pickled}[use_safetensors]


def read_checkpoint(folder: Folder, candidates: list[str]) -> Checkpoint:
    """Reads and checks the headers. No weight is read or downloaded."""
    for name in candidates:  # a config can name one
        require_inside(folder, name)
    if (entry := folder.find(candidates)) is None:
        raise _no_weights(folder, candidates)
    shard_of = _read_shard_index(folder, entry) if entry.endswith(".json") else {}
    files = {name: folder.open(name) for name in sorted(set(shard_of.values())) or [entry]}
    indexes = {name: _read_tensors(name, file) for name, file in files.items()}
    tensors = {key: tensor for index in indexes.values() for key, tensor in index.items()}
    # Where two shards hold the same name, the index says which is meant.
    tensors |= {key: indexes[name][key] for key, name in shard_of.items() if key in indexes[name]}
    return Checkpoint(folder, list(files.values()), tensors)


def _no_weights(folder: Folder, candidates: list[str]) -> CheckpointError:
    if shard := next(folder.path.glob("*-of-*.safetensors"), None):
        return CheckpointError(
            f"{folder.name} has shards such as {shard.name}, but not model.safetensors.index.json, "
            "which lists them. Download it too."
        )
    for name in candidates:
        if any(path.name.startswith(name) for path in folder.path.iterdir()):
            return folder.missing(name)
    return CheckpointError(f"{folder.name} has no weights: none of {', '.join(candidates)}.")


def _read_shard_index(folder: Folder, filename: str) -> dict[str, str]:
    if (path := folder.fetch(filename)) is None:
        raise folder.missing(filename)
    file = LocalFile(path)
    refuse_pointer(file)
    try:
        if file.size > safetensors_format.MAX_HEADER_BYTES:
            limit = format_size(safetensors_format.MAX_HEADER_BYTES)
            raise ValueError(f"it passes the limit of {limit}")
        index = json.loads(file.read(0, file.size))
        shard_of = index.get("weight_map") if isinstance(index, dict) else None
        if not shard_of or not isinstance(shard_of, dict):
            raise ValueError("it has no weight_map")
        for name, _ in itertools.groupby(shard_of.values()):
            if not isinstance(name, str) or not stays_inside(name):
                raise ValueError(f"{name!r} is not a file in the model's folder")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a valid shard index: {one_line(error)}.") from error
    return shard_of


def _read_tensors(filename: str, file: File) -> dict[str, StoredTensor]:
    refuse_pointer(file)
    is_pickled = filename.endswith((".bin", ".pt", ".pth"))
    return (torch_format if is_pickled else safetensors_format).read_index(file)


def refuse_pointer(file: File) -> None:
    if file.size < 1024 and _LFS_POINTER in file.read(0, 32):
        raise CheckpointError(
            f"{file.name} is a git-lfs pointer, not the file. Run `git lfs pull` in its folder."
        )
