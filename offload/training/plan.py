"""What a training run would keep where, and how long a step would take."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from offload.activations.budget import heap_slack
from offload.base.errors import BudgetError
from offload.base.sizes import MB, format_size
from offload.hybrid.planning.update_split import UpdateClocks, UpdateWork, assumed_cpu_rate
from offload.integrations.blocks import find_blocks
from offload.loading.inspection import Inspection
from offload.loading.planning import LoadPlan
from offload.machine.rates import Rates
from offload.memory.division import CacheDemand, buffer_bytes
from offload.memory.far_tier import FarTier
from offload.memory.paging import pager
from offload.memory.paging.page import Role, divide, divide_host
from offload.memory.resident_sets import golden_draw
from offload.training.blocks import Saving
from offload.training.logits import has_plain_head
from offload.training.methods import Method, apply_method
from offload.training.needs import Batch, TrainingNeeds, announced_needs, vram_for_pages
from offload.training.optimizers.choice import Choice
from offload.training.paged_adapters import page_new_adapters
from offload.training.pass_time import cpu_pass_seconds, gpu_pass_seconds
from offload.training.ranks import Ranks
from offload.training.recomputation import Costs, Spare, choose_saving, with_tile
from offload.training.sharding import Shard
from offload.training.steps.holding import Holding, Lockstep

_FAR_SLOWDOWN = 4  # of an update whose moments lie on CXL memory (Liaw and Chen, 2025)
_DRIVE_COST = 0.5  # what a second of the drive costs, in wear and CPU, even if nothing waits for it
_COMPILED_BYTES = 100 * MB  # measured: what torch keeps for 16-bit matmuls of varied lengths
_GROWN_BYTES = 35 * MB  # measured: what the process has gained after its first steps, in any dtype
_HOLDING_SHARE = 0.875  # of the room; a run measures its process, and may find a little less
_USES = ("master weights", "saved activations", "gradients", "moments", "frozen weights")

_Row = tuple[str, int, str]  # the tier, the bytes and their use


@dataclass(frozen=True)
class Traffic:
    """The bytes that a step reads and writes. The update is part of the first forward pass."""

    read: int
    written: int
    update_read: int
    update_written: int


@dataclass(frozen=True)
class TrainingPlan:
    """Where a run keeps its tensors, what it writes, and how fast it is. It prints as a table."""

    model: str
    method: str
    dtype: str
    machine: str | None
    host: str | None
    gpu: str | None
    trained_parameters: int
    batch_size: int
    seq_len: int
    accumulate: int
    budget_bytes: int
    least_budget_bytes: int
    gpu_budget_bytes: int
    tiers: list[_Row]
    scratch_bytes: int
    checkpoint_bytes: int
    output_bytes: int
    cached_bytes: int  # the size of a quantized copy that has yet to be made
    traffic: Traffic
    compute_seconds: float
    read_rate: float | None
    write_rate: float | None
    optimizer: str
    state_bytes: int  # the optimizer's moments on this rank
    ranks: int
    kept: list[str]  # what is saved for backward, besides each block's input
    tile: int | None
    lockstep: Lockstep
    steps: int | None = None
    saves: int = 1  # the number of checkpoints, with the one at the end

    @property
    def step_seconds(self) -> float:
        first = self.compute_seconds / (4 * self.accumulate)
        traffic = self.traffic
        # In lockstep the drive waits while the passes between the first and the last use a block.
        alone = self.compute_seconds * max(0, 1 - 2 / self.lockstep.passes)
        update = self._drive_seconds(traffic.update_read, traffic.update_written)
        rest = self._drive_seconds(traffic.read, traffic.written) - update
        return alone + max(first, update) + max(self.compute_seconds - alone - first, rest)

    @property
    def cost(self) -> float:
        """The seconds by which plans for the same step are compared."""
        drive = self._drive_seconds(self.traffic.read, self.traffic.written)
        return self.step_seconds + _DRIVE_COST * drive

    @property
    def bottleneck(self) -> str:
        return "drive" if self.step_seconds > 1.25 * self.compute_seconds else "arithmetic"

    @property
    def advice(self) -> str:
        full = ", --method lora" if self.method == "full" else ""
        return (
            "The drive is the limit. More tokens in a step (--batch-size), more RAM"
            f"{full} or a faster --scratch would help."
        )

    def __str__(self) -> str:
        tokens = self.batch_size * self.seq_len * self.accumulate
        times = f" x {self.accumulate}" if self.accumulate > 1 else ""
        steps = self.steps or 1000
        written = steps * self.traffic.written + self.saves * self.checkpoint_bytes
        written += self.output_bytes
        lines = [
            f"{self.model}: {self.method} fine-tuning of {self.trained_parameters:,} parameters "
            f"with {self.optimizer}, {self.dtype} activations"
        ]
        if self.ranks > 1:
            lines.append(f"On each of {self.ranks} ranks, not counting their exchanges:")
        if self.machine:
            lines.append(f"Simulated for {self.machine}: {self.host}")
        if self.gpu:
            lines.append(f"GPU budget {format_size(self.gpu_budget_bytes)} of {self.gpu}")
        least = format_size(self.least_budget_bytes)
        lines.append(f"Budget {format_size(self.budget_bytes)} (the least that works is {least})")
        lines += [f"  {tier:<7} {format_size(n):>8}  {use}" for tier, n, use in self.tiers if n]
        if self.kept:
            lines.append(f"Kept for backward: {' and '.join(self.kept)}")
        if (together := self.lockstep.passes) > 1:
            held = format_size(sum(self.lockstep.holding))
            lines.append(f"{together} passes run together, a block at a time, which takes {held}")
        if self.tile:
            lines.append(f"Feed-forward blocks and the loss take {self.tile:,} tokens at a time")
        lines.append(
            f"Scratch space: {format_size(self.scratch_bytes)}. A checkpoint: "
            f"{format_size(self.checkpoint_bytes)}. The result: {format_size(self.output_bytes)}"
        )
        if self.cached_bytes:
            lines.append(f"A quantized copy in the cache: {format_size(self.cached_bytes)}")
        lines += [
            f"Written to the SSD in {steps:,} steps: {format_size(written)}",
            f"Predicted: {self.step_seconds:.3g} s for a step of {self.batch_size} x {self.seq_len}"
            f"{times} tokens ({tokens / self.step_seconds:,.0f} tokens/s), "
            f"bound by {self.bottleneck}",
        ]
        if self.bottleneck == "drive":
            lines.append(self.advice)
        return "\n".join(lines)

    def _drive_seconds(self, read: int, written: int) -> float:
        rates = (read, self.read_rate), (written, self.write_rate)
        return sum(nbytes / rate for nbytes, rate in rates if rate)


class _Places(NamedTuple):
    """The bytes on each tier: for each role, and then of the frozen weights."""

    vram: list[int]
    ram: list[int]
    far: list[int]
    drive: list[int]

    @classmethod
    def of(
        cls, wanted: list[int], frozen: int, vram: int, ram: int, for_weights: int, far: FarTier
    ) -> "_Places":
        """The frozen weights get `for_weights` bytes of the RAM before any page does."""
        wholes = [*wanted, frozen]
        in_vram = divide(vram_for_pages(vram, frozen), wanted)
        in_vram.append(min(frozen, vram - sum(in_vram)))
        rest = [whole - part for whole, part in zip(wholes, in_vram, strict=True)]
        in_ram, in_far = divide_host(ram - for_weights, far.limit, rest[:-1])
        in_ram.append(min(rest[-1], ram - sum(in_ram)))
        in_far.append(min(rest[-1] - in_ram[-1], far.limit - sum(in_far)))
        spilled = [whole - sum(kept) for whole, *kept in zip(rest, in_ram, in_far, strict=True)]
        return cls(in_vram, in_ram, in_far, spilled)

    @property
    def outside_vram(self) -> list[int]:
        return [sum(each) for each in zip(self.ram, self.far, self.drive, strict=True)]

    def sent_bytes(self, fetches: float) -> float:
        """Returns the bytes that cross the GPU's link in a pass."""
        outside = self.outside_vram
        return fetches * (outside[Role.WEIGHTS] + outside[-1]) + 2 * outside[Role.ACTIVATIONS]

    def traffic(self, passes: int, fetches: float) -> Traffic:
        weights, inputs, gradients, moments, frozen = self.drive
        return Traffic(
            read=passes * (int(fetches * (weights + frozen)) + inputs + gradients) + moments,
            written=weights + passes * (inputs + gradients) + moments,
            update_read=weights + frozen + gradients + moments,
            update_written=weights + inputs + moments,
        )

    def rows(self, working: _Row, runtime: _Row) -> list[_Row]:
        def named(tier: str, sizes: list[int]) -> list[_Row]:
            return [(tier, size, name) for size, name in zip(sizes, _USES, strict=False)]

        return [
            *named("VRAM", self.vram),
            working,
            *named("RAM", self.ram),
            runtime,
            *named("CXL", self.far),
            *named("scratch", self.drive[:-1]),
            ("drive", self.drive[-1], "frozen weights, read in place"),
        ]


def saved_dtype(inspection: Inspection) -> torch.dtype:
    """Returns the dtype that a trained model is saved in: as asked, or its master weights'."""
    return inspection.parsed.dtype or torch.float32


def plan_training(
    load_plan: LoadPlan,
    method: Method,
    batch_size: int,
    seq_len: int,
    accumulate: int = 1,
    choice: Choice | None = None,
    ranks: Ranks | None = None,
    together: int | None = None,
) -> TrainingPlan:
    """Divides the load plan's budgets among a step's tensors, or raises BudgetError. `together` is
    the number of passes that run in lockstep, by default the best."""
    if together is None:
        step = batch_size, seq_len, accumulate, choice, ranks
        return _with_best_lockstep(partial(plan_training, load_plan, method, *step))
    inspection, use, budget = load_plan.inspection, load_plan.gpu_use, load_plan.budget
    spec, rates = load_plan.build(has_data=False), load_plan.rates()
    machine, scratch = inspection.hardware.machine, inspection.parsed.scratch
    model, is_on_gpu = spec.model, bool(use and use.holds_activations)
    in_ram = use.ram_needs if use else spec.needs
    top_k = max((layer.top_k for layer in spec.inventory.layers), default=1)
    choice, ranks = choice or Choice(), ranks or Ranks()
    page_new_adapters(spec.context)
    optimizer = choice.make(apply_method(model, method, spec.settings.trainable))
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    output_bytes = 4 * trained
    if method.name == "full":
        output_bytes = model.num_parameters() * saved_dtype(inspection).itemsize
    checkpoint_bytes = 4 * trained + optimizer.state_bytes
    optimizer.use_shard(Shard(ranks, model, find_blocks(model), accumulate))
    footprint = replace(spec.footprint, is_on_gpu=is_on_gpu)
    needs = TrainingNeeds.of(model, footprint, top_k, announced_needs(spec.context))
    batch = Batch(batch_size, seq_len, model.dtype.itemsize, has_plain_head(model))
    batch = replace(batch, has_mask=batch_size > 1, has_backward=choice.has_gradients)
    if batch.has_backward and batch.slices_loss and find_blocks(model):
        batch = replace(batch, together=min(together, accumulate))
    vram = use.budget.limit - use.least + use.working.least if use and is_on_gpu else None
    batch = with_tile(needs, batch, vram)
    passes = [batch]
    if method.name == "full":  # its last held-out loss is taken in the dtype that it is saved in
        passes.append(replace(batch, itemsize=saved_dtype(inspection).itemsize, has_backward=False))
        passes[-1] = replace(passes[-1], together=1)
    working, wanted = max(map(needs.activations, passes)) + needs.small_bytes, needs.pages(batch)
    working += footprint.fetched
    purpose = f"Training {spec.needs.name} on {batch_size} x {seq_len} tokens"
    hint = ", or lower --batch-size and raise --accumulate"
    vram_room = 0
    if use and is_on_gpu:
        least = use.least - use.working.least + working
        if (vram_room := use.budget.limit - least) < 0:
            raise use.budget.refusal(least, purpose, hint)
    buffers = max(map(needs.ring_bytes, passes)) + in_ram.demand.least + in_ram.experts.least
    if not is_on_gpu:
        buffers += _GROWN_BYTES + (_COMPILED_BYTES if batch.itemsize < 4 else 0)
    least = in_ram.overhead + buffers + (0 if is_on_gpu else working)
    if (room := budget.usable - least) < 0:
        raise budget.refusal(least, purpose, hint)

    slack = 0 if is_on_gpu else heap_slack(needs.burst(batch), room)
    frozen = int(needs.frozen_share * spec.needs.tiered_bytes)
    to_hold = Holding.of(model, in_ram.experts) if batch.together > 1 else Holding()
    if sum(wanted[: Role.MOMENTS]) + sum(to_hold[1:]) <= vram_room + room - slack:
        to_hold = to_hold._replace(pages=0)  # They all have places of their own.
    holding = to_hold.within(int(_HOLDING_SHARE * (room - slack)))
    room, buffers = room - sum(holding), buffers + sum(holding)
    spare = Spare.beside(sum(wanted) + frozen, vram_room, room - slack + budget.far.limit)
    costs = Costs(model.dtype, None if machine else scratch, rates, is_on_gpu)
    saving = choose_saving(needs, batch, costs, spare) if batch.has_backward else Saving()
    lingering = needs.ring_growth(batch, room - slack) if spare.host < 0 else 0
    wanted = needs.pages(batch, saving)
    room, buffers = room - lingering, buffers + lingering
    fetches = _fetches(needs, batch, saving, bool(lingering))
    groups, sent = -(-accumulate // batch.together), batch.together * fetches
    fetches = 2 if batch.together > 1 and holding == to_hold else sent
    ahead = needs.expert_read_ahead(in_ram.experts, scratch)
    cache = CacheDemand(
        in_ram.experts.least, in_ram.experts.total, in_ram.experts.dense_share, ahead
    )
    for_weights = buffer_bytes(room - slack, in_ram.demand, cache)
    places = _Places.of(wanted, frozen, vram_room, room - slack, for_weights, budget.far)
    spilled = places.drive[:-1]
    tiers = places.rows(
        ("VRAM" if is_on_gpu else "RAM", working + slack, "activations and small tensors' state"),
        ("RAM", budget.outside + in_ram.overhead + buffers, "runtime and buffers"),
    )

    traffic = places.traffic(groups, fetches)
    if rates.gpu and is_on_gpu:
        seconds = accumulate * gpu_pass_seconds(spec.needs, needs, batch, saving, costs.flops)
        seconds = max(seconds, groups * places.sent_bytes(sent) / rates.gpu.link)
    else:
        seconds = accumulate * cpu_pass_seconds(
            spec.needs, needs, batch, saving, rates, costs.flops
        )
        seconds += (traffic.read + traffic.written) / (rates.reading or math.inf)
    update = _update_seconds(rates, is_on_gpu, wanted, places)
    is_striped = any(spilled) and not machine and len(scratch.folders) > 1
    has_to_quantize = spec.quantization and not spec.cached_files
    results = {"products": saving.matmuls, "attention": saving.attention}
    return TrainingPlan(
        model=spec.needs.name,
        method=method.name,
        dtype=spec.needs.dtype,
        machine=machine.name if machine else None,
        host=machine.host if machine else None,
        gpu=use.card.name if use else None,
        trained_parameters=trained,
        batch_size=batch_size,
        seq_len=seq_len,
        accumulate=accumulate,
        budget_bytes=budget.limit,
        least_budget_bytes=budget.least_for(least),
        gpu_budget_bytes=use.budget.limit if use else 0,
        tiers=tiers,
        scratch_bytes=sum(spilled),
        checkpoint_bytes=checkpoint_bytes,
        output_bytes=output_bytes,
        cached_bytes=spec.needs.tiered_bytes if has_to_quantize else 0,
        traffic=traffic,
        compute_seconds=seconds + update / ranks.count,
        read_rate=scratch.rates.read if is_striped else rates.drive,
        write_rate=costs.write_rate if any(spilled) else rates.drive,
        optimizer=choice.name,
        state_bytes=optimizer.state_bytes,
        ranks=ranks.count,
        kept=[name for name, is_kept in results.items() if is_kept],
        tile=batch.tile,
        lockstep=Lockstep(batch.together, holding),
    )


def _with_best_lockstep(plan_for: Callable[[int], TrainingPlan]) -> TrainingPlan:
    """Tries all of a step's passes together, then half of them, and so on, while that gains."""
    alone = best = plan_for(1)
    together = alone.accumulate if alone.traffic.read else 1
    while together > 1:
        with suppress(BudgetError):
            plan = plan_for(together)
            has_room = any(plan.lockstep.holding)
            if plan.lockstep.passes == 1 or (best is not alone and plan.cost >= best.cost):
                break
            best = plan if has_room and plan.cost < best.cost else best
        together = -(-together // 2)
    return best


def _fetches(needs: TrainingNeeds, batch: Batch, saving: Saving, lingers: bool) -> float:
    """Returns how many times a pass fetches each weight."""
    tiles = -(-batch.tokens // batch.tile_tokens)
    uses = 3 - saving.matmuls if batch.has_backward else 2 - lingers
    return uses * (1 + (tiles - 1) * needs.tiled_width / max(1, needs.width))


def _update_seconds(rates: Rates, is_on_gpu: bool, wanted: list[int], places: _Places) -> float:
    """Returns the seconds that a step takes to update the state outside VRAM."""
    roles = [(Role.WEIGHTS, True), (Role.GRADIENTS, False), (Role.MOMENTS, True)]
    outside = places.outside_vram
    slowdown = 1 + (_FAR_SLOWDOWN - 1) * places.far[Role.MOMENTS] / max(1, outside[Role.MOMENTS])
    if not (rates.gpu and is_on_gpu):
        return slowdown * sum(wanted[role] * (1 + changes) for role, changes in roles) / rates.ram
    count = max(1, wanted[Role.WEIGHTS] // pager.PAGE_BYTES)
    clocks = UpdateClocks(assumed_cpu_rate(rates) / slowdown, rates.gpu)
    arrays = [(wanted[role] // count, changes) for role, changes in roles]
    for page in range(count):
        in_vram = [golden_draw(page) * wanted[role] >= outside[role] for role, _ in roles]
        if not all(in_vram):
            clocks.takes_gpu(UpdateWork.of(arrays, in_vram))
    return clocks.seconds
