"""A LoRA's factors, in the order in which a GGUF file has the rows and columns that they adapt."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from offload.base.errors import UsageError
from offload.loading.gguf.families.selection import Selection
from offload.loading.gguf.placing import Piece, Placement
from offload.training.lora_reading import StoredLora, Target


class Update(NamedTuple):
    """What an adapter adds to some of a file's rows: `scale` times `b @ a`."""

    a: torch.Tensor  # [rank, columns]
    b: torch.Tensor  # [rows, rank]
    scale: float


class PlacedLora:
    """An adapter each of whose targets has a place in the file."""

    def __init__(self, stored: StoredLora, placement: Placement) -> None:
        self.stored = stored
        self.targets = {each.parameter: each for each in stored.targets}
        pieces = (piece for each in placement.pieces.values() for piece in each)
        placed = {piece.name for piece in pieces if piece.wanted.is_matrix}
        for name in self.targets:
            if name not in placed:
                reason = "is tied to the embeddings" if name in placement.tied else "has no place"
                raise UsageError(
                    f"The adapter {stored.files.name} changes {name}, which {reason} in a GGUF of "
                    "this model. `offload merge` to a folder keeps that."
                )

    @property
    def held_bytes(self) -> int:
        """The memory that reading the largest target takes."""
        headers = self.stored.headers
        sizes = (sum(headers[key].nbytes for key in each.keys) for each in self.targets.values())
        return 2 * max(sizes, default=0)

    def changes(self, name: str) -> bool:
        """Whether it adds anything but zeros to this tensor of the model."""
        a, b, scale = self.stored.factors(self.targets[name])
        return bool(scale and a.any() and b.any())

    def updates(self, piece: Piece) -> Iterator[Update]:
        """Yields one for each of the piece's matrices."""
        target = self.targets[piece.name]
        left, right = self._by_row_and_column(target)
        for _, matrix in piece.matrices():
            yield _selected(matrix, left, right, target.scale)

    def _by_row_and_column(self, target: Target) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns [matrices, rank, rows] and [matrices, rank, columns] of the model's tensor."""
        a, b, _ = self.stored.factors(target)
        a, b = (a, b) if target.stack else (a[None], b[None])
        return (a, b) if target.is_by_input else (b, a)


def _selected(matrix: Selection, left: torch.Tensor, right: torch.Tensor, scale: float) -> Update:
    index, length = int(matrix.rows[0]) // left.shape[2], left.shape[2]
    rows = left[index].index_select(1, matrix.rows % length).float()
    columns = right[index].index_select(1, matrix.columns).float()
    a, b = (rows, columns) if matrix.is_transposed else (columns, rows)
    return Update(a, b.t(), scale * matrix.factor)
