"""Saving a run while it goes on, and resuming it.

A page is written just after its update, which has brought it into RAM. So a save reads nothing.
"""

import io
import os
import random
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

from offload.base import cuda
from offload.base.errors import CheckpointError, OffloadError, UsageError
from offload.base.interrupts import uninterrupted
from offload.base.native import bytes_at
from offload.base.sizes import MIB, round_up
from offload.memory.page import Access
from offload.memory.paged_array import Chore, PagedArray, settle_all
from offload.models.handle import Handle
from offload.storage.files import ALIGNMENT, Extent
from offload.storage.scratch import WritableFile
from offload.training import checkpoint_file
from offload.training.checkpoint_file import TENSORS, DamagedError, Piece, checksum, read_pieces
from offload.training.optimizer import MOMENTS, AdamW

_PIECE_BYTES = 8 * MIB
_PROGRESS = "progress"  # all but the tensors, as `torch.save` writes it


class Checkpoints:
    """The checkpoints of one run, in folders named `step-N`. Each is whole, or is not there.

    Args:
        keep: How many of the latest stay.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: torch.nn.Module,
        optimizer: AdamW,
        scheduler: Any = None,
        keep: int = 2,
    ) -> None:
        if not isinstance(optimizer, AdamW):
            raise UsageError("offload.Checkpoints takes an offload.AdamW.")
        if type(keep) is not int or keep < 1:
            raise UsageError(f"keep must be a positive whole number, not {keep!r}.")
        self.folder, self._keep = Path(folder).expanduser(), keep
        self._model, self._optimizer, self._scheduler = model, optimizer, scheduler
        self._writing: _Writing | None = None
        self._publishing: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "offload-checkpoint")
        optimizer.register_step_pre_hook(lambda *_: self._finish_writing())

    def save(self, step: int, **extra: Any) -> None:
        """Starts a checkpoint. It is complete soon after the next step, or after `wait`.

        `extra`, such as the position in the data, is plain values and tensors.
        """
        if type(step) is not int or step < 0:
            raise UsageError(f"step must be a whole number, not {step!r}.")
        self.wait()
        if (folders := list_checkpoints(self.folder)) and _step_of(folders[-1]) > step:
            raise UsageError(
                f"{folders[-1]} is later than step {step}, so a resume would take it instead. "
                "Resume from it, remove it, or choose another folder."
            )
        optimizer = self._optimizer
        tensors = self._tensors()
        progress = {
            "extra": extra | {"step": step},
            "groups": [_without(group, "params") for group in optimizer.param_groups],
            "skipped_steps": optimizer.skipped_steps,
            "scheduler": self._scheduler and self._scheduler.state_dict(),
            "random": _random_state(),
        }
        torch.save(progress, saved := io.BytesIO())
        try:
            torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
        except Exception as error:
            raise UsageError("A checkpoint holds only plain values and tensors.") from error
        tensors[_PROGRESS] = [torch.frombuffer(saved.getbuffer(), dtype=torch.uint8)]
        with uninterrupted(), _explained(self.folder):
            for stale in self.folder.glob(".step-*"):
                shutil.rmtree(stale)
            self._writing = _Writing(self.folder / f".step-{step}", tensors)

    def wait(self) -> None:
        """Until the latest checkpoint is safely on the drive."""
        self._finish_writing()
        if publishing := self._publishing:
            publishing.exception()
            self._check_publishing()

    def resume(self) -> dict[str, Any] | None:
        """Loads the latest checkpoint, and gives its `step` and `extra`. None if there is none."""
        self.wait()
        if not (folders := list_checkpoints(self.folder)):
            return None
        folder, tensors = folders[-1], self._tensors()
        with _explaining_damage(folders):
            stored = checkpoint_file.read_manifest(folder)
            for name in sorted(stored.keys() - {_PROGRESS} | tensors.keys()):
                if stored.get(name, {}).get("layouts") != [*map(_layout, tensors.get(name, ()))]:
                    raise CheckpointError(f"{folder} is of another model: {name} differs.")
            for name, entry in stored.items():  # all of it, before anything is changed
                for pieces in entry["pieces"]:
                    sum(1 for _ in read_pieces(folder, name, pieces))
            saved = b"".join(read_pieces(folder, _PROGRESS, stored[_PROGRESS]["pieces"][0]))
            progress = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
            if len(progress["groups"]) != len(self._optimizer.param_groups):
                raise CheckpointError(f"{folder} is of an optimizer with other groups.")
            for name, group in tensors.items():
                for tensor, pieces in zip(group, stored[name]["pieces"], strict=True):
                    _load(tensor, read_pieces(folder, name, pieces))
        for own, settings in zip(self._optimizer.param_groups, progress["groups"], strict=True):
            own.update(settings)
        self._optimizer.skipped_steps = progress["skipped_steps"]
        for parameter, state in self._optimizer.state.items():
            if "master" in state and not isinstance(parameter, Handle):
                parameter.detach().copy_(state["master"])
        if self._scheduler and progress["scheduler"]:
            self._scheduler.load_state_dict(progress["scheduler"])
        _set_random_state(progress["random"])
        return progress["extra"]

    def _tensors(self) -> dict[str, list[torch.Tensor]]:
        """For a parameter: its master, its two moments and its count of steps."""
        optimizer, tensors = self._optimizer, {}
        trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for name, parameter in self._model.named_parameters():
            if id(parameter) in trained and parameter.requires_grad:
                state = optimizer.state_of(parameter)
                master = state.get("master", parameter.detach())
                tensors[name] = [master, *(state[key] for key in (*MOMENTS, "step"))]
            trained.discard(id(parameter))
        if trained:
            raise UsageError("The optimizer has parameters that are not the model's.")
        stored = self._model.state_dict().keys()
        return tensors | {n: [each] for n, each in self._model.named_buffers() if n in stored}

    def _finish_writing(self) -> None:
        self._check_publishing()
        if writing := self._writing:
            with uninterrupted():
                self._writing = None
                try:
                    writing.finish()
                except BaseException:
                    shutil.rmtree(writing.folder, ignore_errors=True)
                    raise
                self._publishing = self._thread.submit(self._publish, writing)

    def _check_publishing(self) -> None:
        if (publishing := self._publishing) and publishing.done():
            self._publishing = None
            publishing.result()

    def _publish(self, writing: "_Writing") -> None:
        with _explained(self.folder, writing.folder):
            os.fsync(writing.file.descriptor)
            writing.file.close()
            checkpoint_file.write_manifest(writing.folder, writing.entries)
            checkpoint_file.sync_folder(writing.folder)
            final = self.folder / writing.folder.name[1:]
            replaced = [final.rename(f"{writing.folder}-old")] if final.exists() else []
            writing.folder.rename(final)
            checkpoint_file.sync_folder(self.folder)
            folders = list_checkpoints(self.folder)
            old = folders[: max(0, folders.index(final) + 1 - self._keep)]
            # Renamed first, so that no checkpoint is ever half deleted.
            for folder in replaced + [each.rename(self.folder / f".{each.name}") for each in old]:
                shutil.rmtree(folder)


class _Writing:
    """Plain tensors are written at once, and pages as their turn comes."""

    def __init__(self, folder: Path, tensors: dict[str, list[torch.Tensor]]) -> None:
        self.folder, self._end = folder, 0
        self.entries: dict[str, Any] = {
            name: {"layouts": [*map(_layout, group)], "pieces": [*map(self._lay_out, group)]}
            for name, group in tensors.items()
        }
        self._arrays: list[PagedArray] = []
        with _explained(folder.parent, folder):
            folder.mkdir(parents=True)
            (folder / TENSORS).write_bytes(bytes(ALIGNMENT))
            self.file = WritableFile(folder / TENSORS)
            self.file.reserve(self._end, ahead=0)
            for name, group in tensors.items():
                for tensor, pieces in zip(group, self.entries[name]["pieces"], strict=True):
                    if not isinstance(tensor, Handle):
                        self._write_plain(tensor, pieces)
        for name, group in tensors.items():
            if arrays := [each.paged() for each in group if isinstance(each, Handle)]:
                write = partial(self._write_pages, arrays[1:], self.entries[name]["pieces"])
                arrays[0].defer(Chore(write, arrays[1:]), changes=False)
                self._arrays.append(arrays[0])

    def finish(self) -> None:
        settle_all(self._arrays)
        for pager in {array.pager for array in self._arrays}:
            with pager.working():
                pager.finish_writes()

    def _lay_out(self, tensor: torch.Tensor) -> list[Piece]:
        if isinstance(tensor, Handle):
            lengths = [page.extent.length for page in tensor.paged().pages]
        else:
            starts = range(0, tensor.nbytes, _PIECE_BYTES)
            lengths = [min(_PIECE_BYTES, tensor.nbytes - start) for start in starts]
        pieces = []
        for length in lengths:
            pieces.append((self._end, length, ""))
            self._end += round_up(length, ALIGNMENT)
        return pieces

    def _write_plain(self, tensor: torch.Tensor, pieces: list[Piece], first: int = 0) -> None:
        values, done = tensor.detach().cpu().contiguous(), 0
        while done < values.nbytes:
            offset, length, _ = pieces[first]
            self.file.write(offset, data := bytes_at(values.data_ptr() + done, length))
            pieces[first] = offset, length, checksum(data)
            first, done = first + 1, done + length

    def _write_pages(
        self, moments: list[PagedArray], pieces: list[list[Piece]], master: PagedArray, index: int
    ) -> None:
        for array, own in zip((master, *moments), pieces, strict=False):
            with array.lease_as_is(index, Access.READ) as rows:
                if not rows.is_cpu:
                    self._write_plain(rows, own, index)
                    continue
                offset, length, _ = own[index]
                array.pager.copy_to(array.pages[index], Extent(self.file, offset, length))
                own[index] = offset, length, checksum(bytes_at(rows.data_ptr(), length))


def list_checkpoints(folder: Path) -> list[Path]:
    """The oldest first."""
    found = [each for each in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", each.name)]
    return sorted(found, key=_step_of)


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


@contextmanager
def _explaining_damage(folders: list[Path]) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        then = f"resume from {folders[-2].name}" if len(folders) > 1 else "start afresh"
        raise CheckpointError(
            f"The checkpoint {folders[-1]} is damaged: {error}. Delete or move it to {then}."
        ) from None


@contextmanager
def _explained(folder: Path, unfinished: Path | None = None) -> Iterator[None]:
    try:
        yield
    except (OSError, OffloadError) as error:
        if unfinished:
            shutil.rmtree(unfinished, ignore_errors=True)
        if isinstance(error, OffloadError):
            raise
        raise OffloadError(f"Cannot write a checkpoint in {folder}: {error.strerror}.") from error


def _layout(tensor: torch.Tensor) -> list[Any]:
    """Its dtype, its shape, and the order of its axes in the file."""
    if isinstance(tensor, Handle):
        return ["float32", [*tensor.shape], tensor.view_of.storage_order]
    return [str(tensor.dtype).removeprefix("torch."), [*tensor.shape], [*range(tensor.ndim)]]


def _load(tensor: torch.Tensor, pieces: Iterator[bytearray]) -> None:
    if isinstance(tensor, Handle):
        start = 0
        for data in pieces:
            tensor.paged().write(start, torch.frombuffer(data, dtype=torch.float32))
            start += len(data) // 4
    elif tensor.numel():
        values = torch.frombuffer(bytearray().join(pieces), dtype=tensor.dtype)
        tensor.copy_(values.view(tensor.shape))


def _without(group: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != key}


def _random_state() -> dict[str, Any]:
    kind, keys, *rest = numpy.random.get_state(legacy=True)
    return {
        "torch": torch.get_rng_state(),
        "cuda": cuda.random_state(),
        "python": random.getstate(),
        "numpy": (kind, numpy.asarray(keys).tolist(), *rest),
    }


def _set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    cuda.set_random_state(state["cuda"])
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
