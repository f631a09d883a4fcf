"""Passes a running model's counters on, so that they correct the probe's cached rates."""

from typing import Any

import torch

from offload.engine.parts import Parts
from offload.machine.probes.observed_rates import ObservedRates

_MOST_STREAMED = 1 / 8  # Weights that have just been read may still be in the CPU's cache.


class RateMonitor:
    """Measures the drive's and the CPU's speed from the counters around each pass."""

    def __init__(self, parts: Parts) -> None:
        needs = parts.needs
        self._matmul, self._stream = parts.context.matmul, parts.stream
        self._dense_bytes = needs.demand.total
        self._watches_matmuls = not (parts.neurons or parts.governor.budget.far.limit)
        weights = sum(each.length / each.itemsize for each in needs.matrices)
        self.observed = ObservedRates(
            parts.context.isa,
            sum(each.length for each in needs.matrices) / weights if weights else needs.itemsize,
            needs.quant_types[0] if needs.quant_types else None,
            parts.files,
            reads_in_bulk=not needs.experts,
        )

    def note_reads(self) -> None:
        reader = self._stream.residency.reader
        self.observed.note_reads(reader.bytes_read, reader.busy_seconds)

    def note_pass(self, ids: Any, before: tuple[int, float, int]) -> None:
        """A prompt or a batch is bound by arithmetic, so only single tokens tell RAM's rate."""
        self.note_reads()
        if not (self._watches_matmuls and isinstance(ids, torch.Tensor) and ids.numel() == 1):
            return
        after = self.counters()
        nbytes, seconds, streamed = after[0] - before[0], after[1] - before[1], after[2] - before[2]
        # A weight that one pass uses twice may come from the CPU's cache as well.
        if nbytes <= self._dense_bytes and streamed <= _MOST_STREAMED * nbytes:
            self.observed.note_token(nbytes, seconds)

    def counters(self) -> tuple[int, float, int]:
        """Returns the dense bytes that the CPU has multiplied, its seconds, and the bytes read."""
        return *self._matmul.cpu_work, self._stream.bytes_missed
