"""Runs several LoRA adapters over one base, so that each sequence of a pass may have its own.

The model keeps its modules and its weights. A matmul is made once for all the tokens, and each
adapter's low-rank product is then added to the rows of its own tokens.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

from offload.hybrid.planning.speculation import FUSED_PACK_TOKENS
from offload.integrations.patching import Forward, around_forward
from offload.integrations.peft_patches import adding_to_stacks
from offload.kernels.lora import NO_ADAPTER, AdapterRows, ExpertsLora, Lora

_ATTRIBUTE = "_offload_adapters"


class Adapter(NamedTuple):
    """One of a model's adapters."""

    number: int
    shares_passes: bool = True  # or else it adapts a module whose rows are not the pass's tokens
    obstacle: str | None = None  # why its steps cannot be fused


class AdaptedSequence(NamedTuple):
    """One sequence of a pass. `adapter` is a name, or None for the model's default."""

    adapter: str | None
    tokens: int = 1
    logit_rows: int = 1


class Adapters:
    """A model's adapters by their names, and which of them the running pass uses.

    One that is named None is the default. Without it, the default is the base.
    """

    def __init__(self, by_name: Mapping[str | None, Adapter]) -> None:
        self._by_name = {None: Adapter(NO_ADAPTER), **by_name}
        self._obstacles = {e.number: e.obstacle for e in by_name.values() if e.obstacle}
        # Fused steps read this table, which holds `rows` whenever they are few enough.
        self.table = torch.zeros(1 + FUSED_PACK_TOKENS, dtype=torch.int32, device="cpu")
        self._entries = self.table.numpy()
        default = AdapterRows((self._by_name[None].number,))
        self._select(default, default)

    def give_to(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    @property
    def obstacle(self) -> str | None:
        """Why the running pass cannot be fused, if that is due to an adapter."""
        return next(filter(None, map(self._obstacles.get, self.rows.used)), None)

    def group_of(self, name: str | None) -> int | None:
        """Returns a key that all the sequences of a pass must have in common."""
        adapter = self._by_name[name]
        return None if adapter.shares_passes else adapter.number

    def selected(self, sequences: Sequence[AdaptedSequence]) -> AbstractContextManager[None]:
        """Returns the context for a pass over these sequences, whose tokens lie end to end."""
        tokens, logit_rows = list[int](), list[int]()
        for each in sequences:
            number = self._by_name[each.adapter].number
            tokens += [number] * each.tokens
            logit_rows += [number] * each.logit_rows
        rows = AdapterRows.of(tokens)
        return self._using(rows, AdapterRows.of(logit_rows) if rows.is_mixed else rows)

    def narrowed(self, start: int, tokens: int) -> AbstractContextManager[None]:
        """Returns the context for a call that gets only these tokens of the pass."""
        return self._using(self.rows.narrow(start, tokens), self._logit_rows)

    def rows_for(self, x: torch.Tensor, is_head: bool = False) -> AdapterRows:
        """Returns the adapter of each of x's rows. A head may get only the rows with logits."""
        rows, count = self.rows, math.prod(x.shape[:-1])
        if is_head and count != len(rows.numbers):
            rows = self._logit_rows
        if rows.is_mixed and not (count == len(rows.numbers) and count in x.shape[:-1]):
            raise RuntimeError("An adapted module's rows are not the tokens of the pass.")
        return rows

    @contextmanager
    def _using(self, rows: AdapterRows, logit_rows: AdapterRows) -> Iterator[None]:
        before = self.rows, self._logit_rows
        try:
            self._select(rows, logit_rows)
            yield
        finally:
            self._select(*before)

    def _select(self, rows: AdapterRows, logit_rows: AdapterRows) -> None:
        self.rows, self._logit_rows = rows, logit_rows
        if (count := len(rows.numbers)) <= FUSED_PACK_TOKENS:
            self._entries[: 1 + count] = count, *rows.numbers


def adapters_of(model: nn.Module) -> Adapters | None:
    return vars(model).get(_ATTRIBUTE)


def narrowing_adapters(module: nn.Module, start: int, tokens: int) -> AbstractContextManager[None]:
    """Returns the context for calling a module on only these tokens of the pass."""
    arounds = map(around_forward, module.modules())
    found = next((each for each in arounds if isinstance(each, AdaptedLinear)), None)
    return found.adapters.narrowed(start, tokens) if found else nullcontext()


@dataclass(frozen=True, eq=False)
class AdaptedLinear:
    """Surrounds a linear module's forward."""

    adapters: Adapters
    lora: Lora
    is_head: bool
    is_fusable: bool  # or else recordings leave it out, and serve only those who do not use it

    def __call__(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        return add_lora(_first(args, kwargs), forward(*args, **kwargs), module, self)

    def add(self, x: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
        """Returns `base`, the product of x and the weight, with the adapters. It may change it."""
        if not self.adapters.rows.uses(self.lora):
            return base
        out, inputs = base.reshape(-1, base.shape[-1]), x.reshape(-1, x.shape[-1])
        for number, own in self.adapters.rows_for(x, self.is_head).runs:
            if factors := self.lora.by_adapter[number]:
                low = inputs[own].to(out.dtype) @ factors.a.to(out).t()
                out[own].addmm_(low, factors.b.to(out), alpha=factors.scale)
        return out.view(base.shape)


def add_lora(
    x: torch.Tensor, base: torch.Tensor, module: nn.Module, adapted: AdaptedLinear
) -> torch.Tensor:
    """A torch function mode sees this as one function, so that a recording can keep it whole."""
    if has_torch_function((base,)):
        return handle_torch_function(add_lora, (base,), x, base, module, adapted)
    return adapted.add(x, base)


@dataclass(frozen=True, eq=False)
class AdaptedExperts:
    """What the adapters add to a layer's experts."""

    adapters: Adapters
    stacks: Mapping[str, Lora]  # up and down, by the names of their parameters

    @property
    def is_used(self) -> bool:
        return any(map(self.adapters.rows.uses, self.stacks.values()))

    def for_tokens(self, x: torch.Tensor) -> ExpertsLora | None:
        up, down = self.stacks.values()
        return ExpertsLora(up, down, self.adapters.rows_for(x)) if self.is_used else None

    def for_fused_steps(self) -> tuple[Any, Any, int]:
        """Returns it as the core takes it, for whatever adapters each pass selects."""
        up, down = self.stacks.values()
        return up.core, down.core, self.adapters.table.data_ptr()

    def run_own_code(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Runs the module's own code once for each run of tokens that have one adapter."""
        takes_rows, results = getattr(module, "is_transposed", True), []
        for number, own in self.adapters.rows_for(_first(args, kwargs)).runs:
            deltas = {}
            for name, lora in self.stacks.items():
                if factors := lora.by_adapter[number]:
                    left, right = factors[:2] if takes_rows else factors[1::-1]
                    dtype = getattr(module, name).dtype
                    deltas[name] = left.mT.to(dtype) * factors.scale, right.to(dtype)
            with adding_to_stacks(module, deltas):
                named = {name: each[own] for name, each in kwargs.items()}
                results.append(forward(*(each[own] for each in args), **named))
        return torch.cat(results)


def _first(args: Sequence[torch.Tensor], kwargs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return args[0] if args else next(iter(kwargs.values()))
