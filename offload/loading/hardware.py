"""The machine that a model is loaded on, or planned for: its GPU, its far tier and its rates."""

import logging
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from offload.base import native
from offload.base.errors import NoGpuError
from offload.base.notices import say_once
from offload.base.sizes import MB, ProcessSize, Size, format_size
from offload.config import Options
from offload.devices import registry, self_test
from offload.devices.interface import Gpu, GpuKind
from offload.formats.encodings import QUANT_TYPES, Encoding, QuantType
from offload.graph.gpu.shared import FUSED_PATHS
from offload.hybrid.planning.needs import Needs
from offload.kernels import on_device
from offload.kernels.cuda import matmul, matmul_check, matvec, recurrent, recurrent_backward, trust
from offload.kernels.cuda.decoders import has_decoder
from offload.kernels.isa import Isa, choose_isa
from offload.kernels.matmul import Matrix
from offload.loading.options import ParsedOptions
from offload.machine.cpu import cpu_name, use_threads
from offload.machine.description import Card, Machine
from offload.machine.prefault import stop_prefaulting
from offload.machine.probes.formats import probe_formats
from offload.machine.probes.host import probe
from offload.machine.rates import Rates
from offload.machine.system import process_bytes, system_memory
from offload.memory.budget import Budget, check_size
from offload.memory.cxl.budget import CxlSource
from offload.memory.gpu.probe import probe_gpu
from offload.memory.self_tests import COMMON_PATHS
from offload.storage.files import LocalFile

_TOKENIZER_AND_SLACK = 300 * MB
# Each must be compiled and tested first, so a description leaves the rarer quant types out.
_TIMED_ON_GPU = ("Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4", "IQ2_XXS")

_IN_VAIN = "A GPU was asked for, and none can be used."


class Hardware:
    """Finds and measures this machine's devices, or answers from a described `machine`."""

    def __init__(self, isa: Isa, parsed: ParsedOptions, machine: Machine | None) -> None:
        self.isa, self.request, self.machine = isa, parsed.gpu, machine
        self.cxl = CxlSource(isa, parsed.cxl, machine)
        self.cpu_has_bf16 = machine.has_bf16 if machine else isa.has_bf16
        self.gpu: Gpu | None = None
        self._kind = registry.kinds(self.request.device_type)[0]  # until a card is found
        self.no_gpu_reason: str | None = None
        self._without_kernels: list[QuantType] = []  # the model's formats that fail on the GPU

    @property
    def device_name(self) -> str:
        """The value of `device` that asks for the same card."""
        device_type, index = self._kind.device_type, self.request.index
        return device_type if index is None else f"{device_type}:{index}"

    @property
    def host_bytes_to_come(self) -> int:
        """The RAM that the GPU's runtime has yet to take, once `find_card` has found a card."""
        return self._kind.host_bytes if self.machine else self._kind.later_host_bytes

    def find_card(
        self,
        ram: Size | ProcessSize | None = None,
        least_ram: Callable[[], int] = int,
    ) -> Card | None:
        """Opens the GPU. Without one, the reason is noted, or raised if a GPU was asked for."""
        if self.request.is_off:
            return None
        try:
            if self.machine and self.machine.card is None:
                raise NoGpuError(f"{self.machine.name} has none.", is_expected=True)
            if not self.machine:
                self._kind, index = registry.find_gpu(self.request.device_type, self.request.index)
            stop_prefaulting()  # The card's runtime takes much RAM at once.
            if not self.request.is_explicit:
                _require_ram_for(self._kind, ram, least_ram)
            if self.machine:
                return self.machine.card
            self.gpu = gpu = registry.open_gpu(self._kind, index)
        except NoGpuError as error:
            if self.request.is_explicit:
                raise NoGpuError(f"{_IN_VAIN} {error}") from None
            self.go_without(str(error), error.is_expected)
            return None
        total, free = gpu.memory()
        return Card(gpu.name, gpu.link, gpu.has_bf16, total, free, gpu.runtime_bytes)

    def run_self_tests(self, encodings: Collection[Encoding], dtype: torch.dtype) -> None:
        """Runs all the self-tests that a model with such weights needs, in one process."""
        if gpu := self.gpu:
            paths = [*FUSED_PATHS, recurrent.PATH, recurrent_backward.PATH]
            for each in sorted(filter(has_decoder, encodings), key=str):
                paths.append(matvec.path_of(each))
                if matmul.can_multiply(gpu, dtype, Matrix(each, 0, 0, transposed=False)):
                    paths.append(matmul_check.path_of(each, dtype))
            own = trust.to_test(*paths)
            self_test.run_tests(gpu, [*COMMON_PATHS, *own])

    @property
    def has_recurrent_kernels(self) -> bool:
        """Whether they passed in `run_self_tests`. A described machine's are taken to."""
        gpu, paths = self.gpu, (recurrent.PATH, recurrent_backward.PATH)
        return gpu is None or all(trust.has_passed(gpu, each) for each in paths)

    def test_gpu(self, quant_types: Sequence[QuantType]) -> bool:
        """Says whether the GPU's kernels take all these formats. A described machine's do."""
        if gpu := self.gpu:
            self._without_kernels = [
                each for each in quant_types if not on_device.has_kernels(each, gpu.device)
            ]
        return not self._without_kernels

    def describe(self, name: str, folder: Path) -> Machine:
        """Measures this machine afresh, with the drive that holds `folder`."""
        card, memory = self.find_card(), system_memory()
        if self.gpu:
            self_test.run_tests(self.gpu, COMMON_PATHS, refresh=True)
            trust.failure_of(self.gpu, *(matvec.path_of(QUANT_TYPES[e]) for e in _TIMED_ON_GPU))
        vram_room = card.free_bytes if card else None
        rates = self.rates(folder, [], QUANT_TYPES.values(), memory.available, vram_room, True)
        threads = torch.get_num_threads()
        source = f"Measured by offload probe, with {threads} threads."
        cxl = self.cxl.measure(memory.available // 2)
        cpu = cpu_name(), self.cpu_has_bf16
        return Machine(name, source, *cpu, *memory, card, rates, cxl, threads)

    def with_cxl(self, budget: Budget, needs: Needs, is_real: bool, trains: bool) -> Budget:
        """Returns the budget with its far tier. Unless it `is_real`, an asked size is not cut."""
        useful = sys.maxsize if trains else needs.whole_bytes
        ram = budget.usable if trains else min(budget.usable, needs.most)
        probe_room = min(budget.usable - needs.overhead, needs.whole_bytes)
        far = self.cxl.tier(useful if is_real else None, ram, probe_room, self.gpu)
        return replace(budget, far=far)

    def go_without(self, reason: str, is_expected: bool = False) -> None:
        self.no_gpu_reason = reason
        level = logging.INFO if is_expected else logging.WARNING
        say_once(f"offload runs on the CPU. {reason}", level)

    def rates(
        self,
        folder: Path,
        files: Sequence[LocalFile],
        quant_types: Collection[QuantType],
        ram_room: int,
        vram_room: int | None,
        refresh: bool = False,
    ) -> Rates:
        """Returns the rates, probed within these bytes. The GPU needs a `vram_room`."""
        if self.machine:
            return self.machine.rates
        rates = probe(self.isa, folder, files, ram_room, refresh)
        rates = replace(rates, formats=probe_formats(self.isa, quant_types, ram_room, refresh))
        if self.gpu is None or vram_room is None:
            return rates
        self_test.run_tests(self.gpu, COMMON_PATHS)
        room = min(ram_room, vram_room, self.gpu.memory()[1] // 2, system_memory().available // 2)
        try:
            found = probe_gpu(self.gpu, self.isa, quant_types, room, refresh)
        except RuntimeError as error:
            if not self.gpu.kind.is_out_of_memory(error):
                raise
            raise NoGpuError(
                f"{self.gpu.name} has no memory left. Close the programs that use it, or run on "
                "the CPU with gpu=0 (--gpu 0)."
            ) from None
        # Weights stream to the GPU no faster than it can unpack them.
        slow = [on_device.fallback_rate(e, found.launch_seconds) for e in self._without_kernels]
        return replace(rates, gpu=replace(found, link=min([found.link, *slow])))


def open_hardware(
    options: Options, parsed: ParsedOptions, machine: Machine | None = None
) -> Hardware:
    """Sets the kernels and threads up, and refuses a GPU or CXL tier that was asked for in vain.
    It does not start the GPU's runtime."""
    isa = replace(choose_isa(), rounds=parsed.dtype is not torch.float32)
    native.warn_if_missing()
    use_threads(options.threads)
    _settle_mkl()
    hardware = Hardware(isa, parsed, machine)
    use_threads(options.threads)  # again, since the CXL tier may have taken a socket's cores
    if parsed.gpu.is_explicit and not machine:
        try:
            registry.find_gpu(parsed.gpu.device_type, parsed.gpu.index)
        except NoGpuError as error:
            raise NoGpuError(f"{_IN_VAIN} {error}") from None
    return hardware


@cache
def _settle_mkl() -> None:
    """Calls each function once, since racing first calls may be imprecise (pytorch#188792)."""
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf):
        function(one)


def _require_ram_for(
    kind: GpuKind, ram: Size | ProcessSize | None, least: Callable[[], int]
) -> None:
    """Starting a GPU's runtime cannot be undone, so a budget for the process is checked first."""
    if isinstance(ram, ProcessSize) and (asked := check_size(ram)) is not None:
        needed = least() + process_bytes() + kind.host_bytes + _TOKENIZER_AND_SLACK
        if needed > asked:
            raise NoGpuError(
                f"{kind.name} itself takes RAM, so it needs --ram {format_size(needed * 1.05)}."
            )
