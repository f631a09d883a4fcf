"""An open model: its memory, and the methods that are replaced on it."""

import logging
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import tqdm

from offload.activations.budget import ActivationBudget
from offload.activations.footprint import Footprint
from offload.base.errors import UsageError
from offload.engine.gpu_parts import GpuChoice, GpuParts
from offload.engine.methods import flatten_inputs_of_plain_head, replace_methods
from offload.engine.precision import note_stored_precision
from offload.engine.rate_watch import RateWatch
from offload.engine.runner import ModelRunner
from offload.engine.stats import Stats, with_cxl, with_experts, with_gpu, with_neurons, with_pager
from offload.experts.mixture import Mixture
from offload.experts.profile import Profile
from offload.hybrid.planning.needs import Needs
from offload.layers.inventory import WeightInventory
from offload.layers.neuron_forward import NeuronCalls
from offload.loading.base_record import BaseRecord
from offload.memory.budget import Budget
from offload.memory.cyclic import CyclicStream
from offload.memory.governor import Cache, Governor
from offload.neurons.gathering import Gatherer
from offload.storage.files import LocalFile
from offload.tensor.store import Store

_ATTRIBUTE = "_offload_runtime"
_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


class Runtime:
    """Belongs to the model and never refers to it, so that it goes when the model does."""

    def __init__(
        self,
        store: Store,
        inventory: WeightInventory,
        footprint: Footprint,
        needs: Needs,
        budget: Budget,
        files: list[LocalFile],
        choice: GpuChoice | None,
    ) -> None:
        self.needs, self._rates = needs, choice.rates if choice else None
        footprint = replace(footprint, is_on_gpu=bool(choice and choice.use.holds_activations))
        self.store, self.footprint, self._files = store, footprint, files
        inventory.link()
        self._side = side = GpuParts(choice, inventory) if choice else None
        drives = max((len(each.mirrors.copies) for each in files if each.mirrors), default=1)
        most, for_vram = budget.ceiling + budget.cxl_limit, side.units if side else ()
        self._stream = CyclicStream(
            inventory.units, most, side.gpu if side else None, for_vram, budget.cxl, drives
        )
        overhead = side.use.ram_needs.overhead if side else needs.overhead
        self.layers, self.mixture = inventory.layers, None
        if needs.experts:
            gpu = side.gpu if side and footprint.is_on_gpu else None
            shared = most, self._stream.residency.reader
            vram = side.expert_allowance if side else 0
            self.mixture = Mixture(
                store.isa, self.layers, needs.experts, *shared, gpu, vram, budget.cxl
            )
            store.experts = self.mixture.runner
        self.neurons = NeuronCalls(inventory.bundled, store) if inventory.bundled else None
        cache: Cache | None = self.mixture
        if self.neurons and self.neurons.skips:
            self.neurons.gatherer = Gatherer(store.isa, self.neurons.layers, self._stream)
            cache = self.neurons.gatherer.recent
        self._governor = governor = Governor(self._stream, budget, overhead, cache)
        self._save_profile: Callable[[], object] = lambda: None
        if side:
            side.start(store.isa, governor, self.mixture.vram if self.mixture else None)
            if self.mixture:
                self.mixture.share_gpu(side.splitter)
            if self.neurons and self.neurons.skips:
                self.neurons.gatherer.splitter = side.splitter
        store.start(
            governor,
            ActivationBudget(governor, footprint, side.vram if side else None),
            side.splitter if side else None,
        )
        self._watch = RateWatch(store, needs, files, bool(self.neurons and self.neurons.skips))
        # On closing, on collection, or at exit.
        self._correct_rates = weakref.finalize(self, self._watch.observed.report)
        self.scheduler = side.splitter.scheduler if side else None
        self.companions: list[Runtime] = []  # that are closed with it
        self.base: BaseRecord | None = None  # for adapters, if the model came from a checkpoint
        _runtimes.add(self)

    def fill(self) -> None:
        """Reads the weights that stay in VRAM, and then those that stay in RAM."""
        side, governor = self._side, self._governor
        working = self.needs.in_vram if self.footprint.is_on_gpu else self.needs.in_ram
        # Master weights will take the place of those that would be read now.
        aside = sys.maxsize if self.store.trains else working.cache + working.step
        expect = partial(self.store.activation_budget.expect, aside)
        with tqdm(desc="Loading", unit="B", unit_scale=True, disable=None, leave=False) as bar:
            if side:
                if self.footprint.is_on_gpu:
                    expect()
                bar.total = side.vram.tier.missing_bytes(side.vram.allowance)
                side.vram.fill(bar.update)
            expect()
            governor.run(governor.rebalance)
            bar.total = bar.n + self._stream.kept_bytes
            bar.total += self.mixture.bytes_to_fill() if self.mixture else 0
            governor.run(self._stream.fill, bar.update)
            if self.mixture:
                governor.run(self.mixture.fill, bar.update)
        if self.store.trains:
            self.store.activation_budget.ledger.disclaim(self.store.activation_budget)
        self._stream.residency.stall_seconds = 0
        self._watch.note_reads()
        for owner in (self._stream, self.mixture and self.mixture.ram):
            if owner and owner.residency.cxl:
                owner.residency.cxl.verify()

    def keep_profile(self, path: Path, fingerprint: str) -> None:
        """Before `fill`. It is saved on closing, on collection, or at exit."""
        if self.mixture:
            profile = Profile(path, self.layers, self.mixture.usage, fingerprint)
            self._save_profile = weakref.finalize(self, profile.save)
        else:
            logging.getLogger("offload").warning(
                f"{self.needs.name} has no experts to keep in {path}."
            )

    def attach(self, model: Any, ctx_size: int | None, stored_dtype: torch.dtype | None) -> None:
        """`stored_dtype` is the checkpoint's, if the model's own was chosen only for speed."""
        self.runner = ModelRunner(model, self.store, self.footprint, ctx_size, self._rates)
        self.runner.install(model)
        self._watch.install(model)
        flatten_inputs_of_plain_head(model)
        if self.neurons:
            self.neurons.take_over(model)
        replace_methods(model, self.store, stored_dtype)
        note_stored_precision(model, stored_dtype)
        setattr(model, _ATTRIBUTE, self)

    def stats(self) -> Stats:
        stats = self._dense_stats()
        if fusers := self.runner.fusers:
            stats = replace(
                stats, fusion=fusers.stats(), attention_seconds=self.store.attention_seconds
            )
        if self.neurons and self.neurons.skips:
            stats = with_neurons(stats, self.neurons.gatherer)
        if speculation := self.runner.speculation:
            stats = replace(stats, speculation=speculation.stats())
        is_open = not self._governor.is_closed
        if self.mixture:
            stats = with_experts(stats, self.mixture, self._stream, is_open)
        return with_cxl(stats, self._governor) if self._governor.budget.cxl else stats

    def _dense_stats(self) -> Stats:
        stream, store, needs, side = self._stream, self.store, self.needs, self._side
        absent = needs.without_padding(max(0, stream.demand.total - stream.kept_bytes))
        in_vram = side.vram.tier.resident_bytes if side else 0
        if self.footprint.is_on_gpu:
            in_vram += needs.weight_bytes - needs.tiered_bytes
        is_open = not self._governor.is_closed
        stats = Stats(
            budget_bytes=self._governor.budget.limit,
            peak_bytes=self._governor.peak_bytes,
            weight_bytes=needs.weight_bytes,
            resident_bytes=is_open
            * max(0, needs.weight_bytes - needs.experts.weight_bytes - in_vram - absent),
            passes=store.activation_budget.passes,
            bytes_read=stream.residency.reader.bytes_read,
            read_seconds=stream.residency.reader.busy_seconds,
            stall_seconds=stream.residency.stall_seconds,
            hit_rate=1 - stream.bytes_missed / max(1, stream.bytes_used),
            kernel_bytes=side.splitter.cpu_bytes if side else store.kernel_bytes,
            kernel_seconds=side.splitter.cpu_seconds if side else store.kernel_seconds,
            kernels=store.isa.name,
            direct_io=all(file.is_direct for file in self._files),
        )
        if pager := store.pager_if_any:
            stats = with_pager(stats, pager)
        return with_gpu(stats, side, stream, is_open * in_vram) if side else stats

    def close(self) -> None:
        _runtimes.discard(self)
        self._save_profile()
        self._correct_rates()
        for companion in self.companions:
            companion.close()
        if self.runner.fusers:
            self.runner.fusers.close()
        self._governor.close()
        for file in self._files:
            file.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        return self  # a copy of the model shares its weights and its budget

    def __reduce__(self) -> Any:
        raise UsageError("An offloaded model cannot be pickled. Use save_pretrained.")


def runtime_on(model: Any) -> Runtime:
    """Of a model that `load` has just given."""
    return vars(model)[_ATTRIBUTE]


def find_runtimes(model: Any) -> list[Runtime]:
    """Also looks inside wrappers, such as PEFT's."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [vars(each)[_ATTRIBUTE] for each in modules if _ATTRIBUTE in vars(each)]


def runtimes_of(model: Any) -> list[Runtime]:
    if not (runtimes := find_runtimes(model)):
        raise UsageError(f"This {type(model).__name__} is not from offload.load or offload.wrap.")
    return runtimes


def open_runtimes() -> list[Runtime]:
    return list(_runtimes)
