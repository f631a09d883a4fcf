"""Which of a folder's GGUF files is meant, and opening it with all of its splits."""

import re
from collections import Counter
from pathlib import PurePosixPath

from offload.base.errors import CheckpointError
from offload.base.sizes import format_size
from offload.storage.checkpoint import Checkpoint, refuse_pointer, require_inside
from offload.storage.folder import Folder
from offload.storage.gguf_format import read_header

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|^imatrix|^(mtp|dflash2?|eagle3|dspark)[-_.]", re.IGNORECASE)
# llama.cpp takes these for a draft's anywhere in a name. A whole model that includes its prediction
# layers has MTP in capitals.
_DRAFT = re.compile(r"mtp-|(?<![a-z])(?i:dflash2?|eagle\d?|dspark|draft)[-_./]|^(?i:mtp)/")
_TYPE = re.compile(r"(?<![a-z])(i?q\d|b?f16|f32)", re.IGNORECASE)
_MOST_LISTED = 60


def choose_gguf(folder: Folder, tag: str | None) -> str | None:
    """Returns the file that a tag such as Q4_K_M names. Without a tag, the only one, or None."""
    sizes: Counter[str] = Counter()
    for name, size in sorted(folder.list_files(".gguf").items()):
        if not _is_companion(PurePosixPath(name).name):
            sizes[_SPLIT.sub(r"-00001-of-\2", name)] += size
    # Where every name has such a word, it is the model's own name.
    if models := {name: size for name, size in sizes.items() if not _DRAFT.search(name)}:
        sizes = Counter(models)
    if tag:
        pattern = re.compile(rf"(^|[-./_]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
        # Of Q4_K_M and UD-Q4_K_M, the plain one.
        if matching := sorted(filter(pattern.search, sizes), key=len):
            return matching[0]
    elif len(sizes) < 2:
        return next(iter(sizes), None)
    if not sizes:
        raise CheckpointError(f"{folder.name} has no GGUF files, so there is no {tag} to choose.")
    problem = f"has no {tag}" if tag else f"has {len(sizes)} GGUF models"
    listed = sorted(sizes, key=sizes.__getitem__)[:_MOST_LISTED]
    example = re.split(r"[-./]", _SPLIT.sub("", listed[len(listed) // 2]))[-2]
    raise CheckpointError(
        f"{folder.name} {problem}. Choose one, as in {folder.name}:{example}"
        + "".join(f"\n  {format_size(sizes[name]):>8}  {name}" for name in listed)
    )


def read_gguf(folder: Folder, filename: str) -> Checkpoint:
    """Reads the headers of all splits, given any one. No weight is read or downloaded."""
    require_inside(folder, filename)
    names = [filename]
    if split := _SPLIT.search(filename):
        numbers = range(1, max(1, int(split[2])) + 1)
        names = [_SPLIT.sub(rf"-{number:05}-of-\2", filename) for number in numbers]
    files, headers = [], []
    for index, name in enumerate(names):
        file = folder.open(name)
        refuse_pointer(file)
        header = read_header(file)
        files.append(file)
        headers.append(header)
        place = [str(header.metadata.get(f"split.{key}", 0)) for key in ("no", "count")]
        if place != [str(index), str(len(names))] and (len(names) > 1 or place != ["0", "0"]):
            raise CheckpointError(
                f"{file.name} says that it is split {place[0][:9]} (from 0) of {place[1][:9]}. "
                "Keep the splits in one folder, with names that end as in -00001-of-00003.gguf."
            )
    tensors = {name: tensor for each in headers for name, tensor in each.tensors.items()}
    metadata, found = headers[0].metadata, sum(len(each.tensors) for each in headers)
    stated = metadata.get("split.tensors.count")
    if found != len(tensors) or (type(stated) is int and stated != found):
        raise CheckpointError(f"The splits of {files[0].name} do not belong together.")
    return Checkpoint(folder, files, tensors, metadata)


def _is_companion(name: str) -> bool:
    """Whether the file is no model. A model's name may have "imatrix" too, beside its type."""
    return bool(_COMPANION.search(name) or ("imatrix" in name.lower() and not _TYPE.search(name)))
