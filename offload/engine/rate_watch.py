"""Passes a running model's counters on, so that they correct the probe's cached rates."""

import functools
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch

from offload.hybrid.planning.needs import Needs
from offload.machine.probes.observed_rates import ObservedRates
from offload.storage.files import LocalFile
from offload.tensor.store import Store

_MOST_STREAMED = 1 / 8  # Weights that have just been read may still be in the CPU's cache.


class RateWatch:
    def __init__(
        self, store: Store, needs: Needs, files: Sequence[LocalFile], skips_neurons: bool
    ) -> None:
        self._store, self._dense_bytes = store, needs.demand.total
        self._watches_matmuls = not (skips_neurons or store.governor.budget.cxl)
        weights = sum(each.length / each.itemsize for each in needs.matrices)
        self.observed = ObservedRates(
            store.isa,
            sum(each.length for each in needs.matrices) / weights if weights else needs.itemsize,
            needs.quant_types[0] if needs.quant_types else None,
            files,
            reads_in_bulk=not (skips_neurons or needs.experts),
        )

    def install(self, model: Any) -> None:
        """Around the model's own `forward` attribute. A deep copy binds both to the copy."""
        inner = vars(model)["forward"].__func__

        @functools.wraps(inner)
        def forward(bound: Any, *args: Any, **kwargs: Any) -> Any:
            before = self._counters()
            output = inner(bound, *args, **kwargs)
            self._note_pass(args[0] if args else kwargs.get("input_ids"), before)
            return output

        model.forward = MethodType(forward, model)

    def note_reads(self) -> None:
        reader = self._store.governor.stream.residency.reader
        self.observed.note_reads(reader.bytes_read, reader.busy_seconds)

    def _note_pass(self, ids: Any, before: tuple[int, float, int]) -> None:
        """A prompt or a batch is bound by arithmetic, so only single tokens tell RAM's rate."""
        self.note_reads()
        if not (self._watches_matmuls and isinstance(ids, torch.Tensor) and ids.numel() == 1):
            return
        after = self._counters()
        length, seconds, streamed = after[0] - before[0], after[1] - before[1], after[2] - before[2]
        # A weight that one pass uses twice may come from the CPU's cache as well.
        if length <= self._dense_bytes and streamed <= _MOST_STREAMED * length:
            self.observed.note_token(length, seconds)

    def _counters(self) -> tuple[int, float, int]:
        """Of dense weights: the bytes that the CPU multiplied, its seconds, and the bytes read."""
        store = self._store
        streamed = store.governor.stream.bytes_missed
        if splitter := store.splitter:
            return splitter.cpu_bytes, splitter.cpu_seconds, streamed
        return store.kernel_bytes, store.kernel_seconds, streamed
