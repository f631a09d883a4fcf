"""What a training run would keep where, and how long a step would take."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from offload.base.sizes import format_size
from offload.memory.page import Role, divide
from offload.memory.rates import Rates
from offload.memory.training_probe import product_rate
from offload.models.footprint import output_head
from offload.models.opening import Opening
from offload.models.workspace import heap_slack
from offload.training.keeping import keeps_products
from offload.training.methods import Method, apply_method
from offload.training.needs import Batch, TrainingNeeds

_UPDATE_BYTES = 7  # moved in RAM for each byte of master weights
_OUTSIDE_PRODUCTS = 1.25  # norms, activations and the loss
_SUSTAINED_SHARE = 2  # a described drive is taken to write at this part of its read rate
_ROLE_NAMES = ("master weights", "saved activations", "gradients", "moments")


@dataclass(frozen=True)
class Traffic:
    """Of a step, in bytes. The update happens during the first forward pass."""

    read: int
    written: int
    update_read: int
    update_written: int


@dataclass(frozen=True)
class TrainingPlan:
    model: str
    method: str
    dtype: str
    machine: str | None
    gpu: str | None
    trained_parameters: int
    batch_size: int
    seq_len: int
    accumulate: int
    budget_bytes: int
    least_budget_bytes: int
    gpu_budget_bytes: int
    tiers: list[tuple[str, int, str]]  # the tier, the bytes and their use
    scratch_bytes: int
    checkpoint_bytes: int
    output_bytes: int
    cached_bytes: int  # of a quantized copy that has yet to be made
    traffic: Traffic
    compute_seconds: float
    read_rate: float | None
    write_rate: float | None
    steps: int | None = None
    saves: int = 0

    @property
    def step_seconds(self) -> float:
        first = self.compute_seconds / (4 * self.accumulate)
        traffic = self.traffic
        update = self._drive_seconds(traffic.update_read, traffic.update_written)
        rest = self._drive_seconds(traffic.read, traffic.written) - update
        return max(first, update) + max(self.compute_seconds - first, rest)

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
        times = f" x {self.accumulate}" * (self.accumulate > 1)
        steps = self.steps or 1000
        written = steps * self.traffic.written + self.saves * self.checkpoint_bytes
        lines = [
            f"{self.model}: {self.method} fine-tuning of {self.trained_parameters:,} parameters, "
            f"{self.dtype} activations",
            self.machine and f"Simulated for {self.machine}",
            self.gpu and f"GPU budget {format_size(self.gpu_budget_bytes)} of {self.gpu}",
            f"Budget {format_size(self.budget_bytes)} "
            f"(the least that works is {format_size(self.least_budget_bytes)})",
            *(f"  {tier:<7} {format_size(n):>8}  {use}" for tier, n, use in self.tiers if n),
            f"Scratch space: {format_size(self.scratch_bytes)}. A checkpoint: "
            f"{format_size(self.checkpoint_bytes)}. The result: {format_size(self.output_bytes)}",
            self.cached_bytes
            and f"A quantized copy in the cache: {format_size(self.cached_bytes)}",
            f"Written to the SSD in {steps:,} steps: {written / 1e12:.3g} TB",
            f"Predicted: {self.step_seconds:.3g} s for a step of {self.batch_size} x {self.seq_len}"
            f"{times} tokens ({tokens / self.step_seconds:,.0f} tokens/s), "
            f"bound by {self.bottleneck}",
            self.bottleneck == "drive" and self.advice,
        ]
        return "\n".join(line for line in lines if line)

    def _drive_seconds(self, read: int, written: int) -> float:
        rates = (read, self.read_rate), (written, self.write_rate)
        return sum(length / rate for length, rate in rates if rate)


def plan_training(
    opening: Opening,
    method: Method,
    batch_size: int,
    seq_len: int,
    accumulate: int = 1,
    is_real: bool = False,
) -> TrainingPlan:
    """Refuses budgets that cannot work."""
    blueprint, use, budget, rates, machine = opening.outline(is_real)
    model, is_on_gpu = blueprint.model, bool(use and use.holds_activations)
    in_ram = use.ram_needs if use else blueprint.needs
    top_k = max((layer.top_k for layer in blueprint.survey.layers), default=1)
    multiplied = _multiplied_parameters(model, top_k)
    apply_method(model, method, blueprint.store.trainable)
    footprint = replace(blueprint.footprint, is_on_gpu=is_on_gpu)
    needs, batch = (
        TrainingNeeds.of(model, footprint, top_k),
        Batch(batch_size, seq_len, model.dtype.itemsize),
    )
    working, wanted = needs.activations(batch) + needs.small_bytes, needs.pages(batch)
    purpose = f"Training {blueprint.needs.name} on {batch_size} x {seq_len} tokens"
    mend = ", or lower --batch-size and raise --accumulate"
    vram_room = 0
    if use and is_on_gpu:
        least = use.least - use.working.least + working
        if (vram_room := use.budget.limit - least) < 0:
            raise use.budget.refusal(least, purpose, mend)
    buffers = needs.ring_bytes(batch) + in_ram.demand.least + in_ram.experts.least
    least = in_ram.overhead + buffers + working * (not is_on_gpu)
    if (room := budget.limit - budget.outside - least) < 0:
        raise budget.refusal(least, purpose, mend)

    slack = 0 if is_on_gpu else heap_slack(needs.burst(batch), room)
    frozen = blueprint.needs.tiered_bytes * (not needs.paged_bytes)
    spare, folder = room - slack - sum(wanted) - frozen, opening.scratch
    keeps = not (use or machine) and keeps_products(needs, batch, model.dtype, spare, folder)
    wanted, uses = needs.pages(batch, keeps), 3 - keeps  # of each weight, in a pass
    *in_vram, frozen_in_vram = divide(vram_room, [*wanted, frozen])
    rest = [
        whole - part
        for whole, part in zip([*wanted, frozen], [*in_vram, frozen_in_vram], strict=True)
    ]
    *kept, frozen_in_ram = divide(room - slack, rest)
    spilled = [whole - part for whole, part in zip(rest, kept, strict=False)]
    streamed = rest[-1] - frozen_in_ram
    tiers = [
        *(("VRAM", size, name) for size, name in zip(in_vram, _ROLE_NAMES, strict=True)),
        ("VRAM", frozen_in_vram, "frozen weights"),
        ("VRAM" if is_on_gpu else "RAM", working + slack, "activations and small tensors' state"),
        *(("RAM", size, name) for size, name in zip(kept, _ROLE_NAMES, strict=True)),
        ("RAM", frozen_in_ram, "frozen weights"),
        ("RAM", budget.outside + in_ram.overhead + buffers, "runtime and buffers"),
        *(("scratch", size, name) for size, name in zip(spilled, _ROLE_NAMES, strict=True)),
        ("drive", streamed, "frozen weights, read in place"),
    ]

    attention = 8 * footprint.layers * footprint.heads * footprint.head_size * seq_len
    flop = (
        batch.tokens * accumulate * (2 * (uses + bool(needs.paged_bytes)) * multiplied + attention)
    )
    seconds = _OUTSIDE_PRODUCTS * flop / _flops(rates, model.dtype, is_on_gpu, machine is None)
    if rates.gpu and is_on_gpu:
        sent = 3 * (rest[Role.WEIGHTS] + rest[-1]) + 2 * rest[Role.ACTIVATIONS]
        seconds = max(seconds, accumulate * sent / rates.gpu.link)
        seconds += accumulate * rest[Role.GRADIENTS] * (1 / rates.gpu.link + 3 / rates.ram)
    seconds += _UPDATE_BYTES * rest[Role.MOMENTS] / 2 / rates.ram
    if machine or not any(spilled):
        writing = rates.drive and rates.drive / _SUSTAINED_SHARE
    else:
        writing = folder.rates.write
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    return TrainingPlan(
        model=blueprint.needs.name,
        method=method.name,
        dtype=blueprint.needs.dtype,
        machine=machine,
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
        checkpoint_bytes=12 * trained,
        output_bytes=trained * (opening.saved_dtype.itemsize if needs.paged_bytes else 4),
        cached_bytes=blueprint.needs.tiered_bytes * opening.has_to_quantize,
        traffic=_traffic(spilled, streamed, accumulate, uses),
        compute_seconds=seconds,
        read_rate=rates.drive,
        write_rate=writing,
    )


def _traffic(spilled: list[int], streamed: int, passes: int, uses: int) -> Traffic:
    weights, inputs, gradients, moments = spilled
    return Traffic(
        read=passes * (uses * (weights + streamed) + inputs + gradients) + moments,
        written=weights + passes * (inputs + gradients) + moments,
        update_read=weights + streamed + gradients + moments,
        update_written=weights + inputs + moments,
    )


def _flops(rates: Rates, dtype: torch.dtype, is_on_gpu: bool, is_here: bool) -> float:
    if rates.gpu and is_on_gpu:
        return rates.gpu.flops if dtype.itemsize == 2 else rates.gpu.float32_flops
    return product_rate(dtype) if is_here else rates.flops


def _multiplied_parameters(model: Any, top_k: int) -> int:
    """For each token."""
    head: Any = output_head(model)
    return sum(
        each.numel() // len(each) * top_k if each.ndim == 3 else each.numel()
        for module in model.modules()
        if not isinstance(module, torch.nn.Embedding) or module == head
        for each in module.parameters(recurse=False)
        if each.ndim > 1
    )
