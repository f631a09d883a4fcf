"""A layer of frozen experts in training, forward or backward, with the activations on the GPU.

Experts that VRAM lacks are copied to it, or run on the CPU, whichever ends sooner. The backward
pass has the forward's routing in RAM, so it waits for the GPU only if the CPU takes part.
"""

from collections.abc import Sequence
from functools import partial

import numpy
import torch

from offload.experts.cpu_share import CpuShare, bytes_of_expert, bytes_of_pair, cut_pairs
from offload.experts.cpu_training import CpuTraining, parts_in_order
from offload.experts.layer import Expert, ExpertLayer
from offload.experts.on_gpu import GpuExperts
from offload.experts.policy import Numbers, Sweep
from offload.experts.ram import RamCache
from offload.experts.vram import part_offsets
from offload.experts.vram_slots import NO_NUMBERS, numbers_of
from offload.experts.waves import Waves, pairs_of, sort_pairs
from offload.hybrid.paged_matmul import is_in_backward
from offload.hybrid.planning.expert_schedule import ExpertCosts, count_to_copy
from offload.kernels.cuda import trust
from offload.kernels.cuda.training import check, experts
from offload.kernels.cuda.training.experts import LayerPass, Scratch
from offload.kernels.cuda.training.grouped import Group, Members
from offload.kernels.mixture import ExpertShape

_LEAST_NEEDED_AHEAD = 0.9  # of a layer's experts, for the next layer's to be copied unasked


class GpuTraining:
    """It is not thread-safe, and the caches must `recover` after any exception."""

    def __init__(
        self, gpu: GpuExperts, cpu: CpuTraining, ram: RamCache, layers: Sequence[ExpertLayer]
    ) -> None:
        self._gpu, self._cpu, self._ram, self._layers = gpu, cpu, ram, layers
        self._chosen: dict[int, Numbers] = {}  # the experts of each layer's latest forward pass
        # A layer is called for each tile of tokens, and again where it is recomputed.
        self._latest: tuple[int, bool] | None = None  # its number, and whether in backward
        self._calls = self._calls_before = 0  # of the latest layer, and of the one before it

    def can_run(self, layer: ExpertLayer, dtype: torch.dtype) -> bool:
        card, shapes = self._gpu.vram.gpu, layer.shapes
        if not all(each and experts.can_run(card, each, dtype) for each in shapes):
            return False
        encodings = {matrix.encoding for each in shapes if each for matrix in each.matrices}
        paths = (check.path_of(each, dtype) for each in encodings)
        return self._cpu.can_run(layer, dtype) and not trust.failure_of(card, *paths)

    def run(
        self, layer: ExpertLayer, chosen: torch.Tensor, work: LayerPass, cpu_bytes: int
    ) -> None:
        """`chosen` is int64 in RAM. The CPU's share may take `cpu_bytes` of RAM at a time."""
        assert layer.shape is not None
        vram, cache, first = self._gpu.vram, self._ram.cache, layer.numbers.start
        (tokens, top_k), sweep = chosen.shape, Sweep.BACKWARD if is_in_backward() else Sweep.FORWARD
        counts = numpy.array(cache.note(layer.number, chosen.data_ptr(), tokens, top_k, sweep))
        needed, pairs = counts.nonzero()[0], sort_pairs(chosen.numpy(), len(counts))
        cache.count((first + needed).tolist(), True)
        is_present = vram.has(first + needed)
        present, lacking = needed[is_present], needed[~is_present]
        for_cpu = self._choose_for_cpu(layer, work, counts, present, lacking, cpu_bytes)
        runs = cut_pairs(work, chosen, pairs_of(pairs, counts, for_cpu), cpu_bytes)
        shares = (CpuShare(self._gpu, layer, work, chosen, each) for each in runs)
        share = next(shares, None)  # Its inputs are fetched before the GPU has more to do.
        scratch = Scratch.allocate(layer.shape, work)
        run_alike = partial(self._run_alike, layer, work, scratch, pairs, counts)
        waves = Waves(vram, layer, first + present, run_alike)
        copied = [layer.experts[index] for index in numpy.setdiff1d(lacking, for_cpu)]
        self._run_arrivals(waves, copied, share)
        self._copy_ahead(layer, first + needed)
        while share:
            share.add_results()
            share = None  # Only one fits in RAM.
            if share := next(shares, None):
                self._run_arrivals(waves, [], share)

    def _choose_for_cpu(
        self,
        layer: ExpertLayer,
        work: LayerPass,
        counts: Numbers,
        present: Numbers,
        lacking: Numbers,
        cpu_bytes: int,
    ) -> Numbers:
        """Returns the indices of the experts that the CPU runs, which have the fewest tokens."""
        if not (lacking.size and self._gpu.vram.slots.count):
            return lacking
        if not self._ram.slot_count:  # What streams from the drive is slower than the link.
            return NO_NUMBERS
        setting, order = self._gpu.scheduler.setting, lacking[numpy.argsort(-counts[lacking])]
        costs = ExpertCosts.of(setting, layer.length, layer.itemsize, work.x.itemsize)
        # An expert's factors and their gradients must cross if the CPU runs it.
        factor_bytes = bytes_of_expert(work)
        costs = costs._replace(copy=costs.copy * max(0, 1 - factor_bytes / layer.length))
        copied = count_to_copy(costs, counts[present].tolist(), counts[order].tolist())[0]
        rest = order[copied:][::-1]
        return rest[(factor_bytes + bytes_of_pair(work) * counts[rest]).cumsum() <= cpu_bytes]

    def _run_arrivals(self, waves: Waves, copied: list[Expert], share: CpuShare | None) -> None:
        """Runs each expert as RAM delivers it. The GPU starts as soon as it has all of its own."""
        to_come, for_cpu = len(copied), set(share.experts if share else ())
        wanted = sorted([*copied, *for_cpu], key=lambda each: each.number)
        # The order of the parts matters only to experts that stream, which all go to one side.
        batches = self._ram.deliver(wanted, partial(parts_in_order, share.work) if share else None)
        if not to_come:
            waves.run()
        for batch in batches:
            own = [each for each in batch if each in for_cpu]
            waves.add(numbers_of([each for each in batch if each not in for_cpu]))
            if not (to_come := to_come - len(batch) + len(own)):
                waves.run()
            if share and own:
                self._cpu.run(share.work, own)

    def _run_alike(
        self,
        layer: ExpertLayer,
        work: LayerPass,
        scratch: Scratch,
        pairs: Numbers,
        counts: Numbers,
        shape: ExpertShape,
        indices: Numbers,
        slots: Numbers,
    ) -> None:
        members = Members(slots, indices, counts[indices])
        group = Group.of(members, pairs_of(pairs, counts, indices), work.x.dtype, self._gpu.send)
        offsets = part_offsets(layer.experts[indices[0]])
        self._gpu.vram.gpu.launch(launches := experts.run(shape, offsets, group, work, scratch))
        self._gpu.launches += len(launches)

    def _copy_ahead(self, layer: ExpertLayer, needed: Numbers) -> None:
        """After what is probably the layer's last call, starts copying the next layer's experts.
        In backward, those are the ones that its forward pass chose."""
        is_backward = is_in_backward()
        if self._latest != (latest := (layer.number, is_backward)):
            self._latest, self._calls_before, self._calls = latest, self._calls, 0
        self._calls += 1
        if not is_backward:
            earlier = self._chosen[layer.number] if self._calls > 1 else NO_NUMBERS
            self._chosen[layer.number] = numpy.union1d(earlier, needed)
        if self._calls < self._calls_before or not self._gpu.vram.slots.count:
            return
        if is_backward:
            self._gpu.copy_ahead(self._chosen.get(layer.number - 1, NO_NUMBERS))
        elif needed.size >= _LEAST_NEEDED_AHEAD * len(layer.experts):
            for later in self._layers[layer.number + 1 : layer.number + 2]:
                self._gpu.copy_ahead(numbers_of(later.experts))
