"""Reads a tuned model's weights in the order in which a GGUF file has them."""

from collections.abc import Mapping

import torch

from offload.base.errors import UsageError
from offload.devices.interface import CPU
from offload.engine.precision import is_sliceable, read_in_slices, unrounded
from offload.loading.gguf.families.selection import Selection
from offload.loading.gguf.placing import CONVERT_INSTEAD, Piece, Placement
from offload.tensor.offloaded import OffloadedTensor
from offload.training.export.writing import SLICE_ELEMENTS


class TunedWeights:
    """The tensors that replace a file's. What the file could not hold of them is refused."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], placement: Placement) -> None:
        self._tensors, self._placement = tensors, placement
        self._held: tuple[object, torch.Tensor] | None = None  # what was last read whole
        for piece in (piece for each in placement.pieces.values() for piece in each):
            if (shape := tensors[piece.name].shape) != piece.wanted.target.shape:
                raise UsageError(
                    f"The adapter gives {piece.name} the shape {list(shape)}, which does not fit "
                    f"the GGUF. {CONVERT_INSTEAD}"
                )
        for name, implied in placement.constants.items():
            if not torch.allclose(_read(tensors[name]), implied.float()):
                raise UsageError(f"offload cannot put {name} in a GGUF. {CONVERT_INSTEAD}")
        for name, source in placement.tied.items():
            if not _are_equal(tensors[name], tensors[source]):
                raise UsageError(
                    f"The GGUF has one tensor for {name} and {source}, which differ in this model. "
                    f"{CONVERT_INSTEAD}"
                )

    @property
    def held_bytes(self) -> int:
        """The most memory that is taken by what cannot be read a few rows at a time."""
        pieces = (piece for each in self._placement.pieces.values() for piece in each)
        return max(map(self._bytes_to_hold, pieces), default=0)

    def whole(self, piece: Piece) -> torch.Tensor:
        return torch.as_tensor(piece.converted(_read(self._tensors[piece.name])))

    def rows(self, piece: Piece, matrix: Selection, wanted: slice) -> torch.Tensor:
        """Returns some rows of one of the piece's matrices."""
        tensor = self._tensors[piece.name].detach()
        index, rows = int(matrix.rows[0]) // tensor.shape[-2], matrix.rows % tensor.shape[-2]
        if _must_be_whole(tensor):
            tensor = self._hold(piece.name, tensor)
        source = tensor[index] if tensor.ndim == 3 else tensor
        is_by_rows = is_sliceable(source) and not matrix.is_transposed
        if isinstance(source, OffloadedTensor) and not is_by_rows:
            source = self._hold((piece.name, index), source)
        if matrix.is_transposed:
            found = source.index_select(1, matrix.columns[wanted]).index_select(0, rows).t()
        else:
            found = _gather(source, rows[wanted]).index_select(1, matrix.columns)
        return found.float() * matrix.factor

    def _hold(self, key: object, tensor: torch.Tensor) -> torch.Tensor:
        if not self._held or self._held[0] != key:
            self._held = None
            self._held = key, _read(tensor)
        return self._held[1]

    def _bytes_to_hold(self, piece: Piece) -> int:
        tensor = self._tensors[piece.name].detach()
        if not piece.wanted.is_matrix:
            return 32 * tensor.numel()
        if not isinstance(tensor, OffloadedTensor):
            return 0
        if not _must_be_whole(tensor):
            tensor = tensor[0] if tensor.ndim == 3 else tensor
            if is_sliceable(tensor) and not piece.selection().is_transposed:
                return 0
        assert isinstance(tensor, OffloadedTensor)
        return tensor.offloaded_storage.bytes_to_read(tensor.view_of) + 4 * tensor.numel()


def _must_be_whole(tensor: torch.Tensor) -> bool:
    """Whether a matrix of this stack costs as much to read as all of it."""
    return tensor.ndim == 3 and not is_sliceable(tensor)


def _read(tensor: torch.Tensor) -> torch.Tensor:
    tensor = unrounded(tensor.detach())
    return (tensor.read(CPU) if isinstance(tensor, OffloadedTensor) else tensor).float()


def _gather(matrix: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Reads these rows, by way of the bands of neighbouring rows in which they lie."""
    out = torch.empty(len(rows), matrix.shape[1])
    step, lowest = max(1, SLICE_ELEMENTS // matrix.shape[1]), int(rows.min())
    bands = (rows - lowest) // step
    for band in bands.unique().tolist():
        is_inside = bands == band
        inside = rows[is_inside]
        first, last = map(int, inside.aminmax())
        out[is_inside] = _read(matrix[first : last + 1])[inside - first]
    return out


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one is other or one.shape != other.shape:
        return one is other
    slices = read_in_slices(one.detach())
    return all(torch.equal(values.float(), _read(other[index])) for index, values in slices)
