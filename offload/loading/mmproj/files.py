"""Finds the mmproj file that goes with a GGUF model, and reads its keys."""

import os
import re
import reprlib
from pathlib import Path, PurePosixPath
from typing import Any

from offload.base.errors import CheckpointError
from offload.loading.gguf.metadata import plain_value
from offload.storage.folder import Folder
from offload.storage.gguf_files import read_gguf

# In order of preference. Sixteen bits lose nothing, since towers are published in them.
_PRECISIONS = ("f16", "bf16", "f32", "q8_0")
_NO_PART_OF_A_NAME = re.compile(
    r"mmproj|model|gguf|ud|i1|imat(rix)?|i?q\d\w*|[bm]?x?fp?\d+\w*|\d{5}|of"
)


def find_mmproj(folder: Folder, filename: str) -> str | None:
    """Returns the model's mmproj file in this folder, if it has one.

    People keep many models in one folder, and projectors of one size fit one another's models. So
    one whose name has no model's in it is taken only where all the models are the same.
    """
    names = sorted(folder.list_files(".gguf"))
    found = [each for each in names if "mmproj" in PurePosixPath(each).name.lower()]
    own, parent = _words(filename), PurePosixPath(filename).parent
    near = [each for each in found if PurePosixPath(each).parent == parent]
    found = near or [each for each in found if "/" not in each]
    named = [each for each in found if _words(each) == own]
    others = [e for e in names if e not in found and PurePosixPath(e).parent == parent]
    is_one_model = all(own <= _words(each) or _words(each) <= own for each in others)
    if not named and is_one_model and len({frozenset(_words(each)) for each in found}) == 1:
        named = [each for each in found if not own or _words(each) <= own or own <= _words(each)]
    if found and not named:
        raise CheckpointError(
            f"It is unclear whether {found[0]} belongs to {filename}. Name it with --mmproj."
        )
    return min(named, key=_rank, default=None)


def _words(name: str) -> set[str]:
    """Returns the words of a file's name that tell one model from another."""
    words = re.split(r"[-. ]", re.sub("mmproj_?", "-", PurePosixPath(name).name.lower()))
    return {each for each in words if each and not _NO_PART_OF_A_NAME.fullmatch(each)}


def _rank(name: str) -> int:
    words = re.split(r"[-./ ]", name.lower())
    return next((rank for rank, each in enumerate(_PRECISIONS) if each in words), len(_PRECISIONS))


def locate_mmproj(named: str | os.PathLike[str], of_model: Folder) -> tuple[Folder, str]:
    """Takes a path, or the name of a file in the model's folder or repository."""
    path = Path(named).expanduser()
    if path.is_file():
        return Folder(str(path.parent), path.parent), path.name
    if os.fspath(named) in of_model.list_files(".gguf"):
        return of_model, os.fspath(named)
    raise CheckpointError(f"The mmproj {named} is no file, here or in {of_model.name}.")


class Mmproj:
    """An mmproj file's header. Its keys are named without `clip.`, and `get` notes those that have
    been followed, so that the others can be refused."""

    def __init__(self, folder: Folder, filename: str) -> None:
        self.folder, self.filename = folder, filename
        self.checkpoint = checkpoint = read_gguf(folder, filename)
        self.name, self.tensors = checkpoint.files[0].name, checkpoint.tensors
        keys = checkpoint.metadata.items()
        self._keys = {k.removeprefix("clip."): e for k, e in keys if k.startswith("clip.")}
        self._read: set[str] = set()
        if not self.get("has_vision_encoder"):
            raise CheckpointError(f"{self.name} is not a vision projector.")
        self.kind = str(self.get("vision.projector_type") or self["projector_type"])[:40]

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return plain_value(self._keys.get(key, default))

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise CheckpointError(f"{self.name} lacks the key clip.{key}.")
        return value

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise CheckpointError(f"{self.name} has no tensor {name}.")
        return self.tensors[name].shape

    def require(self, key: str, value: object) -> None:
        """Refuses a key that has another value than the one which transformers' code has."""
        if self.get(key, value) != value:
            raise self._refusal(key)

    def refuse_unread_keys(self) -> None:
        """A switch that is off changes nothing, and neither does the tower for sound."""
        for key in sorted(self._keys.keys() - self._read):
            is_switch = key.startswith(("has_", "use_"))
            if not ("audio" in key or (is_switch and not self.get(key))):
                raise self._refusal(key)

    def _refusal(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is refused: offload cannot follow its clip.{repr(key[:100])[1:-1]} of "
            f"{reprlib.repr(self.get(key))}, which may change the answers."
        )
