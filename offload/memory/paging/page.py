"""A unit that can change, and the roles by which such units share each tier."""

from collections.abc import Sequence
from enum import Enum, IntEnum, auto

import torch

from offload.memory.residency import Unit
from offload.storage.files import Extent, File


class Role(IntEnum):
    """What a page holds, from most to least traffic for a byte, which is the order of keeping."""

    WEIGHTS = 0
    ACTIVATIONS = 1
    GRADIENTS = 2
    MOMENTS = 3
    KEYS = 4  # and values, of a sequence that is being decoded
    PREFIXES = 5  # those of one that has ended. They get only the room that no weight wants.


# An update reads and writes several arrays at once, and is several times slower on the far tier.
# What is only streamed loses little there.
_FAR_FIRST = Role.PREFIXES, Role.KEYS, Role.ACTIVATIONS, Role.WEIGHTS, Role.GRADIENTS, Role.MOMENTS


class Access(Enum):
    """What a lease does with a page, which decides whether it is read in and written back."""

    READ = auto()
    UPDATE = auto()
    OVERWRITE = auto()


class Page(Unit):
    """A unit that can change. It gets a place in a scratch file when it is first written out."""

    __slots__ = ("draw", "has_data", "is_dirty", "is_placed", "on_gpu", "role")

    def __init__(self, file: File, role: Role, nbytes: int, draw: float) -> None:
        super().__init__(Extent(file, 0, nbytes))
        self.role = role
        self.draw = draw  # it is kept if this is within its role's share
        self.has_data = False  # or else it is all zeros
        self.is_dirty = False
        self.is_placed = False  # in a scratch file, where its extent says
        self.on_gpu: torch.Tensor | None = None


def divide(room: int, wanted: Sequence[int]) -> list[int]:
    """Returns the bytes that each role gets of a tier."""
    return [max(0, min(nbytes, room - sum(wanted[:role]))) for role, nbytes in enumerate(wanted)]


def divide_host(ram: int, far: int, wanted: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns each role's bytes in RAM, and on the far tier, which takes what RAM cannot hold."""
    kept = divide(ram + far, wanted)
    order = [role for role in _FAR_FIRST if role < len(wanted)]
    parts = divide(sum(kept) - ram, [kept[role] for role in order])
    in_far = [part for _, part in sorted(zip(order, parts, strict=True))]
    return [whole - part for whole, part in zip(kept, in_far, strict=True)], in_far
