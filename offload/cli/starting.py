"""A command's first seconds, in which it imports torch and transformers and little else can run."""

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from offload.base.collector import without_collection
from offload.base.sizes import MB, parse_size
from offload.config import Options

_LEAP_BYTES = 750 * MB  # more than a library or a tokenizer takes while no other thread can run
_SPLIT = re.compile(r"-\d+-of-\d+(?=\.gguf$)")


@contextmanager
def quick_start(model: str, options: Options, loads: bool = True) -> Iterator[None]:
    """Surrounds a command that runs a model, or with `loads` off only plans it, and imports what it
    needs. In a process that has torch already it does nothing, since that is a user's program."""
    if "torch" in sys.modules:
        yield
        return
    from offload.integrations.import_table import remembering_scans
    from offload.machine.prefault import stop_prefaulting

    with ExitStack() as for_command:
        for_command.callback(stop_prefaulting)
        if loads:
            _ready_memory(model, options)
        with without_collection(), remembering_scans():
            from offload.integrations.compiler_deferral import deferring_compiler

            if not options.trust_remote_code:  # Such code may compile itself.
                for_command.enter_context(deferring_compiler())
            import offload.api  # noqa: F401

            # The collector would walk these objects for a second while the model loads.
            for_command.callback(gc.unfreeze)
            gc.freeze()
        yield


def _ready_memory(model: str, options: Options) -> None:
    """Has another core touch the memory that the weights will take, where that saves time."""
    from offload.machine.prefault import gives_idle_pages_back, start_prefaulting
    from offload.machine.system import system_memory

    if options.quantize or not gives_idle_pages_back() or len(os.sched_getaffinity(0)) < 2:
        return
    memory = system_memory()
    most = memory.available // 2
    if options.ram is not None:
        most = min(most, parse_size(options.ram, "ram", memory.total) - _LEAP_BYTES)
    if (nbytes := min(most, guess_weight_bytes(model))) > 0:
        start_prefaulting(nbytes, most, least_free_bytes=memory.available // 4)


def guess_weight_bytes(model: str) -> int:
    """Returns the size of the model's weight files on this machine, or 0 if that is unclear.

    It is only a guess, because what finds the files for certain takes those imports.
    """
    with suppress(OSError, ValueError, RuntimeError):
        name, _, tag = (model, "", "") if os.path.exists(model) else model.partition(":")
        path = Path(name).expanduser()
        if not path.exists():
            path = _in_hub_cache(name)
        if path.is_file():
            whole = _SPLIT.sub("", path.name)
            files = [each for each in path.parent.iterdir() if _SPLIT.sub("", each.name) == whole]
        elif tag or not (files := list(path.glob("*.safetensors"))):
            found = (*path.glob("*.gguf"), *path.glob("*/*.gguf"))
            files = [each for each in found if tag.lower() in each.name.lower()]
            if len({_SPLIT.sub("", each.name) for each in files}) > 1:
                return 0
        return sum(each.stat().st_size for each in files)
    return 0


def _in_hub_cache(name: str) -> Path:
    from huggingface_hub import constants

    owner, repository, *inside = name.split("/")
    folder = Path(constants.HF_HUB_CACHE, f"models--{owner}--{repository}")
    commit = (folder / "refs" / "main").read_text().strip()
    return folder.joinpath("snapshots", commit, *inside)
