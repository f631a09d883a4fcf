"""Which of a folder's GGUF files is meant, and opening it with all of its splits and its table."""

import re
from pathlib import PurePosixPath
from typing import Any

from offload.base.errors import CheckpointError
from offload.base.sizes import format_size
from offload.storage.checkpoint import Checkpoint, refuse_pointer, require_inside
from offload.storage.files import File
from offload.storage.folder import Folder
from offload.storage.gguf_format import Header, read_header
from offload.storage.gguf_names import SPLIT, model_sizes, suffix_of, tagged

# The per-layer embeddings or n-grams. They can be most of a model, and may have their own file.
TABLE = "per_layer_token_embd.weight"

_TABLE_PREFIX = "ple-"
_HEAD = re.compile(r"mtp-|^(?i:mtp)[-_./]")
_MOST_LISTED = 60


def choose_gguf(folder: Folder, tag: str | None, may_be_drafter: bool = False) -> str | None:
    """Returns the file that a tag such as Q4_K_M names. Without a tag, the only one, or None."""
    sizes = model_sizes(folder.list_files(".gguf"), may_be_drafter)
    if tag:
        if found := tagged(tag, sizes):
            return found
    elif len(sizes) < 2:
        return next(iter(sizes), None)
    if not sizes:
        raise CheckpointError(f"{folder.name} has no GGUF files, so there is no {tag} to choose.")
    problem = f"has no {tag}" if tag else f"has {len(sizes)} GGUF models"
    listed = sorted(sizes, key=sizes.__getitem__)[:_MOST_LISTED]
    example = folder.name + suffix_of(listed[len(listed) // 2], sizes)
    raise CheckpointError(
        f"{folder.name} {problem}. `offload plan` ranks them. Choose one, as in {example}"
        + "".join(f"\n  {format_size(sizes[name]):>8}  {name}" for name in listed)
    )


def head_files(folder: Folder) -> dict[str, int]:
    """Returns the bytes of each file whose name says that it has only a model's MTP head."""
    return {name: size for name, size in folder.list_files(".gguf").items() if _HEAD.search(name)}


def read_gguf(folder: Folder, filename: str) -> Checkpoint:
    """Reads the headers of all splits, given any one. No weight is read or downloaded."""
    require_inside(folder, filename)
    opened = _open_splits(folder, filename)
    (first, (metadata, *_)), *_ = opened
    tensors = {name: tensor for _, each in opened for name, tensor in each.tensors.items()}
    found, stated = (
        sum(len(each.tensors) for _, each in opened),
        metadata.get("split.tensors.count"),
    )
    if found != len(tensors) or (type(stated) is int and stated != found):
        raise CheckpointError(f"The splits of {first.name} do not belong together.")
    if list(tensors) == [TABLE]:
        raise CheckpointError(
            f"{first.name} has only a model's table of per-layer embeddings. Name the model's own "
            "GGUF instead, and keep this file beside it."
        )
    width = metadata.get(f"{metadata.get('general.architecture')}.embedding_length_per_layer_input")
    if type(width) is int and width > 0 and TABLE not in tensors:
        file, header = _open_table(folder, filename, metadata)
        opened.append((file, header))
        tensors |= header.tensors
    return Checkpoint(folder, [file for file, _ in opened], tensors, metadata)


def _open(folder: Folder, filename: str) -> tuple[File, Header]:
    file = folder.open(filename)
    refuse_pointer(file)
    return file, read_header(file)


def _open_splits(folder: Folder, filename: str) -> list[tuple[File, Header]]:
    names = [filename]
    if split := SPLIT.search(filename):
        numbers = range(1, max(1, int(split[2])) + 1)
        names = [SPLIT.sub(rf"-{number:05}-of-\2", filename) for number in numbers]
    opened = []
    for index, name in enumerate(names):
        file, header = _open(folder, name)
        opened.append((file, header))
        place = [str(header.metadata.get(f"split.{key}", 0)) for key in ("no", "count")]
        if place != [str(index), str(len(names))] and (len(names) > 1 or place != ["0", "0"]):
            raise CheckpointError(
                f"{file.name} says that it is split {place[0][:9]} (from 0) of {place[1][:9]}. "
                "Keep the splits in one folder, with names that end as in -00001-of-00003.gguf."
            )
    return opened


def _open_table(folder: Folder, filename: str, metadata: dict[str, Any]) -> tuple[File, Header]:
    """Opens the table that llama.cpp's converter writes apart: ple-NAME, beside no-ple-NAME. One
    under another name will do if it is the only one, since a table serves every quantization."""
    model = PurePosixPath(SPLIT.sub("", filename))
    twin = model.with_name(_TABLE_PREFIX + model.name.removeprefix(f"no-{_TABLE_PREFIX}"))
    listed = map(PurePosixPath, sorted(folder.list_files(".gguf")))
    tables = [each for each in listed if each.name.startswith(_TABLE_PREFIX)]
    beside = [each for each in tables if each.parent == model.parent]
    choices = [twin] if twin in tables else beside or tables
    if len(choices) != 1:
        others = (
            f" It is unclear which of {', '.join(map(str, choices))} is meant." if choices else ""
        )
        raise CheckpointError(
            f"{filename} lacks its table {TABLE}, which is in a file of its own.{others} Put that "
            f"file, or a link to it, beside the model as {twin.name}. llama.cpp's converter writes "
            "it with --ple-only."
        )
    file, header = _open(folder, str(choices[0]))
    keys = ("general.architecture", "general.name")
    is_same = all(str(header.metadata.get(key)) == str(metadata.get(key)) for key in keys)
    if list(header.tensors) != [TABLE] or not (is_same or choices == [twin]):
        raise CheckpointError(
            f"{file.name} is not the table {TABLE} of {filename}. Put that, or a link to it, "
            f"beside the model as {twin.name}."
        )
    return file, header
