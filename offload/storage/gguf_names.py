"""What the names of GGUF files say: their splits, which are models, and their tags."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_COMPANION = re.compile(r"mmproj|^imatrix|^(ple|mtp|dflash2?|eagle3|dspark)[-_.]", re.IGNORECASE)
# llama.cpp takes these for a draft's anywhere in a name. A whole model that includes its prediction
# layers has MTP in capitals.
_DRAFT = re.compile(r"mtp-|(?<![a-z])(?i:dflash2?|eagle\d?|dspark|draft)[-_./]|^(?i:mtp)/")
_TYPE = re.compile(r"(?<![a-z])(i?q\d|b?f16|f32)", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])(UD-)?([it]?q\d|b?fp?(16|32)|(mx|nv)fp4)\w*", re.IGNORECASE)


def first_split(name: str) -> str:
    return SPLIT.sub(r"-00001-of-\2", name)


def model_sizes(files: Mapping[str, int], may_be_drafter: bool = False) -> dict[str, int]:
    """Returns the bytes of each model among these GGUF files, by the name of its first split."""
    sizes: Counter[str] = Counter()
    for name, size in sorted(files.items()):
        own = PurePosixPath(name).name
        if not _is_companion(own) or (may_be_drafter and own.lower().startswith("eagle3")):
            sizes[first_split(name)] += size
    # Where every name has such a word, it is the model's own name.
    return {name: size for name, size in sizes.items() if not _DRAFT.search(name)} or dict(sizes)


def tagged(tag: str, models: Collection[str]) -> str | None:
    """Returns the model that a tag such as Q4_K_M names."""
    pattern = re.compile(rf"(^|[-./_]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    return min(filter(pattern.search, models), key=_lengths, default=None)


def suffix_of(filename: str, models: Collection[str]) -> str:
    """Returns what names this file after its folder's name: a tag if one does, or else its path."""
    stem = SPLIT.sub("", filename).removesuffix(".gguf")
    for found in reversed(list(_TAG.finditer(stem))):
        for tag in (found[0], stem[found.start() :]):
            if re.fullmatch(r"[\w.-]+", tag) and tagged(tag, models) == filename:
                return f":{tag}"
    return f"/{filename}"


def _lengths(name: str) -> tuple[int, int]:
    """Puts Q4_K_M before UD-Q4_K_M, even if only the former is split and has a folder."""
    return len(SPLIT.sub("", PurePosixPath(name).name)), len(name)


def _is_companion(name: str) -> bool:
    """Whether the file is no model. A model's name may have "imatrix" too, beside its type."""
    return bool(_COMPANION.search(name) or ("imatrix" in name.lower() and not _TYPE.search(name)))
