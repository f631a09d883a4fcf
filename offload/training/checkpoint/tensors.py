"""Moving a rank's tensors to a checkpoint and back.

A page is written just after its update, which has brought it into RAM. So a save reads nothing.
"""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from offload.base.errors import OffloadError
from offload.base.native import bytes_at
from offload.base.sizes import MIB, round_up
from offload.memory.paging.page import Access
from offload.memory.paging.paged_array import DeferredUpdate, PagedArray, apply_all_updates
from offload.storage.files import ALIGNMENT, Extent
from offload.storage.scratch import WritableFile
from offload.tensor.offloaded import OffloadedTensor
from offload.training.checkpoint.file import Piece, checksum, tensors_name

_PIECE_BYTES = 8 * MIB


class TensorWriter:
    """Writes one rank's file: plain tensors at once, and each page when it is next in RAM."""

    def __init__(self, folder: Path, tensors: dict[str, list[torch.Tensor]], rank: int) -> None:
        self.folder = folder
        self._end = 0  # of the pieces that are laid out so far
        self.entries: dict[str, Any] = {
            name: {
                "layouts": [*map(layout_of, group)],
                "pieces": [*map(self._lay_out, group)],
                "rank": rank,
            }
            for name, group in tensors.items()
        }
        self._arrays: list[PagedArray] = []
        groups = [[*zip(tensors[n], e["pieces"], strict=True)] for n, e in self.entries.items()]
        with explained(folder.parent, folder):
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / tensors_name(rank)
            path.write_bytes(bytes(ALIGNMENT))
            self.file = WritableFile(path)
            self.file.reserve(self._end, ahead=0)
            for tensor, pieces in itertools.chain(*groups):
                if not isinstance(tensor, OffloadedTensor):
                    self._write_plain(tensor, pieces)
        for group in groups:
            paged = [(e.paged(), pieces) for e, pieces in group if isinstance(e, OffloadedTensor)]
            beside = [each for each in paged if each[0].is_beside]
            for array, pieces in (each for each in paged if not each[0].is_beside):
                others = [each for each, _ in beside]
                write = partial(self._write_pages, others, [pieces, *(own for _, own in beside)])
                array.defer(DeferredUpdate(write, others), changes=False)
                self._arrays.append(array)
                beside = []  # they go with the master, which is the first

    def finish(self) -> None:
        apply_all_updates(self._arrays)
        for pager in {array.pager for array in self._arrays}:
            with pager.working():
                pager.finish_writes()

    def sync(self) -> None:
        if self.file.close.alive:
            os.fsync(self.file.descriptor)
            self.file.close()

    def _lay_out(self, tensor: torch.Tensor) -> list[Piece]:
        if isinstance(tensor, OffloadedTensor):
            sizes = [page.extent.length for page in tensor.paged().pages]
        else:
            starts = range(0, tensor.nbytes, _PIECE_BYTES)
            sizes = [min(_PIECE_BYTES, tensor.nbytes - start) for start in starts]
        pieces = []
        for nbytes in sizes:
            pieces.append((self._end, nbytes, ""))
            self._end += round_up(nbytes, ALIGNMENT)
        return pieces

    def _write_plain(self, tensor: torch.Tensor, pieces: list[Piece], first: int = 0) -> None:
        values = tensor.detach().cpu().contiguous()
        done = 0
        while done < values.nbytes:
            offset, nbytes, _ = pieces[first]
            data = bytes_at(values.data_ptr() + done, nbytes)
            self.file.write(offset, data)
            pieces[first] = offset, nbytes, checksum(data)
            first += 1
            done += nbytes

    def _write_pages(
        self, moments: list[PagedArray], pieces: list[list[Piece]], master: PagedArray, index: int
    ) -> None:
        for array, own in zip((master, *moments), pieces, strict=True):
            with array.lease_as_is(index, Access.READ) as rows:
                if not rows.is_cpu:
                    self._write_plain(rows, own, index)
                    continue
                offset, nbytes, _ = own[index]
                array.pager.copy_to(array.pages[index], Extent(self.file, offset, nbytes))
                own[index] = offset, nbytes, checksum(bytes_at(rows.data_ptr(), nbytes))


@contextmanager
def explained(folder: Path, unfinished: Path | None = None) -> Iterator[None]:
    """Turns a failure to write into an OffloadError, and removes the `unfinished` folder."""
    try:
        yield
    except (OSError, OffloadError) as error:
        if unfinished:
            shutil.rmtree(unfinished, ignore_errors=True)
        if isinstance(error, OffloadError):
            raise
        reason = error.strerror or error
        raise OffloadError(f"Cannot write a checkpoint in {folder}: {reason}.") from error


def layout_of(tensor: torch.Tensor) -> list[Any]:
    """Returns the tensor's dtype, its shape, and the order of its axes in the file."""
    if isinstance(tensor, OffloadedTensor):
        return ["float32", [*tensor.shape], tensor.view_of.storage_order]
    return [str(tensor.dtype).removeprefix("torch."), [*tensor.shape], [*range(tensor.ndim)]]


def load_tensor(tensor: torch.Tensor, pieces: Iterator[bytearray]) -> None:
    if isinstance(tensor, OffloadedTensor):
        start = 0
        for data in pieces:
            tensor.paged().write(start, torch.frombuffer(data, dtype=torch.float32))
            start += len(data) // 4
    elif tensor.numel():
        values = torch.frombuffer(bytearray().join(pieces), dtype=tensor.dtype)
        tensor.copy_(values.view(tensor.shape))
