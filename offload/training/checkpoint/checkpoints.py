"""Saving a run while it goes on, and resuming it."""

import fcntl
import io
import os
import random
import re
import shutil
import weakref
from collections.abc import Iterator, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy
import torch

from offload.base.errors import CheckpointError, UsageError
from offload.base.interrupts import uninterrupted
from offload.base.privacy import PRIVATE_FOLDER, make_private
from offload.base.staging import lock_folder
from offload.devices import registry
from offload.tensor.offloaded import OffloadedTensor
from offload.training.checkpoint import file
from offload.training.checkpoint.file import DamagedError, read_pieces
from offload.training.checkpoint.tensors import TensorWriter, explained, layout_of, load_tensor
from offload.training.optimizers.base import PagedOptimizer
from offload.training.paged_adapters import in_pages

_PROGRESS = "progress"  # the entry that holds all but the tensors, as `torch.save` writes it
_UNFINISHED = re.compile(r"\.step-[0-9]+(-old)?")


class _FolderLock:
    """Keeps other processes from writing checkpoints in a folder, for as long as it is referred to.

    The writers of one process share it, so one that was abandoned does not block its successor.
    """

    _held: ClassVar[MutableMapping[Path, "_FolderLock"]] = weakref.WeakValueDictionary()

    def __init__(self, folder: Path) -> None:
        weakref.finalize(self, _unlock, lock_folder(folder), os.getpid())

    @classmethod
    def on(cls, folder: Path) -> "_FolderLock":
        folder = folder.resolve()
        cls._held[folder] = lock = cls._held.get(folder) or cls(folder)
        return lock


def _unlock(descriptor: int, owner: int) -> None:
    """Releases the lock before closing, since forked workers hold the descriptor too."""
    if os.getpid() == owner:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


class Checkpoints:
    """The checkpoints of one run, in folders named `step-N`. Each is whole, or is not there.
    Only their owner can read them.

    Args:
        keep: How many of the latest stay.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: torch.nn.Module,
        optimizer: PagedOptimizer,
        scheduler: Any = None,
        keep: int = 2,
    ) -> None:
        if not isinstance(optimizer, PagedOptimizer):
            raise UsageError(
                "offload.Checkpoints takes one of offload's optimizers, such as offload.AdamW."
            )
        if type(keep) is not int or keep < 1:
            raise UsageError(f"keep must be a positive whole number, not {keep!r}.")
        self.folder, self._keep = Path(folder).expanduser(), keep
        self._model, self._optimizer, self._scheduler = model, optimizer, scheduler
        self._writer: TensorWriter | None = None
        self._publishing: Future[None] | None = None
        self._lock: _FolderLock | None = None  # while a checkpoint is being written
        self._thread = ThreadPoolExecutor(1, "offload-checkpoint")
        optimizer.register_step_pre_hook(lambda *_: self._finish_writing())

    def save(self, step: int, **extra: Any) -> None:
        """Starts a checkpoint. It is complete soon after the next step, or after `wait`.

        `extra`, such as the position in the data, is plain values and tensors.
        """
        if type(step) is not int or step < 0:
            raise UsageError(f"step must be a whole number, not {step!r}.")
        self.wait()
        if (folders := list_checkpoints(self.folder)) and step_of(folders[-1]) > step:
            raise UsageError(
                f"{folders[-1]} is later than step {step}, so a resume would take it instead. "
                "Resume from it, remove it, or choose another folder."
            )
        optimizer, ranks = self._optimizer, self._optimizer.shard.ranks
        tensors = {name: group for name, (group, is_own) in self._tensors().items() if is_own}
        groups = [{key: e[key] for key in e if key != "params"} for e in optimizer.param_groups]
        progress = {
            "optimizer": type(optimizer).__name__,
            "extra": extra | {"step": step},
            "groups": groups,
            "skipped_steps": optimizer.skipped_steps,
            "scheduler": self._scheduler.state_dict() if self._scheduler else None,
            "random": _random_state(),
        }
        saved = io.BytesIO()
        torch.save(progress, saved)
        try:
            torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
        except Exception as error:
            raise UsageError("A checkpoint holds only plain values and tensors.") from error
        with uninterrupted(), explained(self.folder):
            if ranks.is_first:
                tensors[_PROGRESS] = [torch.frombuffer(saved.getbuffer(), dtype=torch.uint8)]
                self.folder.mkdir(parents=True, exist_ok=True)
                self._lock = _FolderLock.on(self.folder)
                remove_unfinished(self.folder)
                (self.folder / f".step-{step}").mkdir(PRIVATE_FOLDER)
                _make_all_private(folders)
            ranks.sum(0)  # the other ranks wait until the folder exists
            self._writer = TensorWriter(self.folder / f".step-{step}", tensors, ranks.rank)

    def wait(self) -> None:
        """Waits until the latest checkpoint is safely on the drive."""
        self._finish_writing()
        if publishing := self._publishing:
            publishing.exception()
            self._check_publishing()

    def resume(self) -> dict[str, Any] | None:
        """Loads the latest checkpoint, and returns its `step` and `extra`, or None without one."""
        self.wait()
        if not (folders := list_checkpoints(self.folder)):
            return None
        _make_all_private(folders)
        folder, optimizer = folders[-1], self._optimizer
        with _explaining_damage(folders):
            stored = file.read_manifest(folder)
            saved = b"".join(read_pieces(folder, _PROGRESS, stored.pop(_PROGRESS), 0))
            progress = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
            if (kind := progress.get("optimizer", "AdamW")) != type(optimizer).__name__:
                raise CheckpointError(f"{folder} is of {kind}, not {type(optimizer).__name__}.")
            self._take_orders_of(stored)
            places = self._places_in(folder, stored)
            if len(progress["groups"]) != len(optimizer.param_groups):
                raise CheckpointError(f"{folder} is of an optimizer with other groups.")
            for _, name, index in places:  # every checksum, before anything is changed
                for _ in read_pieces(folder, name, stored[name], index):
                    pass
            optimizer.apply_updates()
            for tensor, name, index in places:
                load_tensor(tensor, read_pieces(folder, name, stored[name], index))
        for own, settings in zip(optimizer.param_groups, progress["groups"], strict=True):
            own.update(settings)
        optimizer.skipped_steps = progress["skipped_steps"]
        for parameter, state in optimizer.state.items():
            if "master" in state and not isinstance(parameter, OffloadedTensor):
                parameter.detach().copy_(state["master"])
        if self._scheduler and progress["scheduler"]:
            self._scheduler.load_state_dict(progress["scheduler"])
        _set_random_state(progress["random"])
        return progress["extra"]

    def _take_orders_of(self, stored: dict[str, Any]) -> None:
        """Stores an adapter's factor by rows if the checkpoint does, as those do that were written
        before factors were paged. An optimizer's packed state cannot be put in another order."""
        for name, parameter in self._model.named_parameters():
            layouts = stored.get(name, {}).get("layouts") or [None]
            is_by_rows = layouts[0] == ["float32", [*parameter.shape], [0, 1]]
            if is_by_rows and "lora_" in name and layout_of(parameter)[2] == [1, 0]:
                assert isinstance(parameter, OffloadedTensor)
                self._optimizer.state.pop(parameter, None)
                context, values = parameter.offloaded_storage.context, parameter.read()
                parameter.data = in_pages(context, values, by_columns=False)

    def _places_in(
        self, folder: Path, stored: dict[str, Any]
    ) -> list[tuple[torch.Tensor, str, int]]:
        """Returns each tensor with its entry's name and its index there, whoever wrote it."""
        tensors = self._tensors()
        places = []
        for name in sorted(stored.keys() | tensors.keys()):
            group, is_own = tensors.get(name, ([], True))
            layouts = stored.get(name, {}).get("layouts", [])
            indices = range(len(layouts)) if is_own or len(layouts) < 2 else (0, len(layouts) - 1)
            if [layouts[index] for index in indices] != [*map(layout_of, group)]:
                raise CheckpointError(f"{folder} is of another model or optimizer: {name} differs.")
            places += [(each, name, index) for each, index in zip(group, indices, strict=True)]
        return places

    def _tensors(self) -> dict[str, tuple[list[torch.Tensor], bool]]:
        """Returns each entry's tensors, and whether this rank is the one to write them."""
        optimizer = self._optimizer
        tensors = {}
        trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for name, parameter in self._model.named_parameters():
            if id(parameter) in trained and parameter.requires_grad:
                tensors[name] = optimizer.stored_tensors(parameter), optimizer.shard.owns(parameter)
            trained.discard(id(parameter))
        if trained:
            raise UsageError("The optimizer has parameters that are not the model's.")
        stored, is_own = self._model.state_dict().keys(), optimizer.shard.ranks.is_first
        return tensors | {n: ([e], is_own) for n, e in self._model.named_buffers() if n in stored}

    def _finish_writing(self) -> None:
        self._check_publishing()
        ranks = self._optimizer.shard.ranks
        if writer := self._writer:
            with uninterrupted():
                self._writer = None
                try:
                    writer.finish()
                    if ranks.count > 1:
                        with explained(self.folder):
                            writer.sync()
                        for entries in ranks.gather(writer.entries):
                            writer.entries |= entries
                except BaseException:
                    shutil.rmtree(writer.folder, ignore_errors=True)
                    self._lock = None
                    raise
                if ranks.is_first:
                    self._publishing = self._thread.submit(self._publish, writer)

    def _check_publishing(self) -> None:
        if (publishing := self._publishing) and publishing.done():
            self._publishing = self._lock = None
            publishing.result()

    def _publish(self, writer: TensorWriter) -> None:
        with explained(self.folder, writer.folder):
            writer.sync()
            file.write_manifest(writer.folder, writer.entries)
            _make_all_private([writer.folder])
            file.sync_folder(writer.folder)
            final = self.folder / writer.folder.name[1:]
            replaced = [final.rename(f"{writer.folder}-old")] if final.exists() else []
            writer.folder.rename(final)
            file.sync_folder(self.folder)
            folders = list_checkpoints(self.folder)
            old = folders[: max(0, folders.index(final) + 1 - self._keep)]
            # Renamed first, so that no checkpoint is ever half deleted.
            for folder in replaced + [each.rename(self.folder / f".{each.name}") for each in old]:
                shutil.rmtree(folder)


def list_checkpoints(folder: Path) -> list[Path]:
    """Returns the folders of the whole checkpoints, oldest first."""
    found = [each for each in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", each.name)]
    return sorted(found, key=step_of)


def remove_unfinished(folder: Path) -> None:
    """Removes what a kill left of checkpoints. No other process may be writing in the folder."""
    for path in [*folder.glob(".step-*")]:
        if _UNFINISHED.fullmatch(path.name):
            shutil.rmtree(path)


def _make_all_private(folders: list[Path]) -> None:
    for folder in folders:
        for path in (folder, *folder.glob("*")):
            make_private(path)


def step_of(folder: Path) -> int:
    """Returns N for the checkpoint in a folder named step-N."""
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


def _random_state() -> dict[str, Any]:
    kind, keys, *rest = numpy.random.get_state(legacy=True)
    return {
        "torch": torch.get_rng_state(),
        **{each.device_type: each.random_state() for each in registry.kinds()},
        "python": random.getstate(),
        "numpy": (kind, numpy.asarray(keys).tolist(), *rest),
    }


def _set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    for kind in registry.kinds():  # a checkpoint may be older than a kind of GPU
        kind.set_random_state(state.get(kind.device_type, []))
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
