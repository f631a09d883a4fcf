"""What every part is given: the GPU or its stand-in, folders, and a way to record findings."""

import gc
import json
import platform
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.report import write_atomically
from offload.base import native
from offload.base.errors import NoGpuError, one_line
from offload.base.sizes import MB, format_size
from offload.devices import registry
from offload.devices.interface import Gpu
from offload.devices.self_test import FastPath, run_tests
from offload.machine.cpu import cpu_name

GB = 10**9
_STAND_IN_BYTES = 100 * MB


class Context:
    """A part's GPU, folders and findings. `is_real` is False on the stand-in, with tiny sizes."""

    def __init__(self, work: Path, out: Path, gpu: Gpu | None, is_real: bool) -> None:
        self.gpu, self.is_real, self.out = gpu, is_real, out
        self.work = work  # It lasts for the whole check.
        self.scratch = work / "part"  # It is deleted after this part.
        self.prompt = [index * 7919 % 1000 for index in range(512 if is_real else 40)]
        self.new_tokens, self.repeats = (48, 3) if is_real else (3, 1)
        self.findings: dict[str, Any] = {}
        self.failures: list[str] = []
        self._setting = _describe_setting(gpu)
        self.save()

    def report(self, title: str, value: object) -> None:
        self.findings[title] = value
        self.save()

    def add_row(self, table: str, row: dict[str, Any]) -> None:
        self.report(table, [*self.findings.get(table, []), row])

    def expect(self, condition: object, failure: str) -> None:
        """Unless the condition holds, the part fails. It goes on measuring all the same."""
        if not condition:
            self.failures.append(failure)
            self.save()

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """An exception in the block fails the part, which goes on after the block."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.expect(False, f"{name}: {type(error).__name__}: {one_line(error)}")

    def run_self_tests(self, paths: list[FastPath]) -> None:
        """Runs the paths' self-tests in one process. At first use, each would start its own."""
        start = time.perf_counter()
        run_tests(self.gpu, paths)
        self.report("Time for self-tests", f"{time.perf_counter() - start:.1f} s")

    def peak_vram(self) -> int:
        return torch.cuda.max_memory_reserved() if self.is_real else self.gpu.peak

    def reset_peak_vram(self) -> None:
        gc.collect()
        self.gpu.release_cached()
        if self.is_real:
            torch.cuda.reset_peak_memory_stats()
        else:
            self.gpu.peak = 0

    def check_vram(self, budget: int, title: str = "Peak VRAM") -> None:
        peak = self.peak_vram()
        found = f"{format_size(peak)} of {format_size(budget)}"
        self.report(title, found)
        self.expect(peak <= budget, f"The GPU budget was broken. {title}: {found}.")

    def save(self) -> None:
        """Writes the findings, with offload's self-tests. A failed self-test fails the part."""
        for path, failure in self.gpu.tested.items() if self.gpu else ():
            if failure and (line := f"Self-test of {path}: {failure}.") not in self.failures:
                self.failures.append(line)
        saved = {"findings": self.findings, "failures": self.failures}
        if self.gpu and (passed := [path for path, why in self.gpu.tested.items() if not why]):
            saved["findings"] = self.findings | {"Self-tests passed": "; ".join(passed)}
        saved |= {"setting": self._setting, "is_simulated": not self.is_real}
        write_atomically(self.scratch / "findings.json", json.dumps(saved))


@contextmanager
def open_context(work: Path, out: Path, uses_gpu: bool = True) -> Iterator[Context]:
    if not uses_gpu:
        yield Context(work, out, None, is_real=True)
        return
    with ExitStack() as stack:
        try:
            kind, index = registry.find_gpu()
        except NoGpuError as absence:
            context = Context(work, out, stack.enter_context(_stand_in()), is_real=False)
            context.report("Why there is no GPU", str(absence))
        else:
            context = Context(work, out, registry.open_gpu(kind, index), is_real=True)
        try:
            yield context
        finally:
            context.save()


@contextmanager
def _stand_in() -> Iterator[Gpu]:
    from support.standin.card import Card

    card = registry.open_gpu(Card(capacity=_STAND_IN_BYTES).kind, 0)
    with registry.registered(card.kind):
        yield card


def _describe_setting(gpu: Gpu | None) -> str:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("transformers", "cuda-bindings"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    card = f"{gpu.name} ({format_size(gpu.memory()[0])}, {gpu.link}) and " if gpu else ""
    lack = " **offload has no native core, so its CPU work is slow.**" if native.MISSING else ""
    return f"On {card}{cpu_name()}, with {', '.join(versions)}.{lack}"


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    found, expected = found.cpu().double(), expected.cpu().double()
    return ((found - expected).norm() / expected.norm()).item()
