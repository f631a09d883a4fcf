"""The steps from a checkpoint's name to a running model. Every check precedes the long work."""

import gc
import logging
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from transformers import AutoTokenizer

from offload.base import native
from offload.base.errors import BudgetError, CheckpointError, UsageError, first_line
from offload.base.sizes import ProcessSize, Size, format_size
from offload.hybrid.planner import Needs, Plan, make_plan, require_room
from offload.kernels.levels import Level, choose_level
from offload.memory.budget import Budget, make_budget
from offload.memory.cpu import use_threads
from offload.memory.probe import probe
from offload.memory.system import process_bytes, trim_heap
from offload.models import architecture, skeleton
from offload.models.context import context_limit
from offload.models.footprint import Footprint, footprint_of
from offload.models.needs import DEFAULT_CONTEXT, describe
from offload.models.options import require_count, sort_options
from offload.models.runtime import Runtime, open_runtimes
from offload.models.store import Store
from offload.models.survey import Survey, read_small_tensors, survey
from offload.storage.checkpoint import locate, read_checkpoint
from offload.storage.files import LocalFile

_LEAST_ANSWER = 32
_TOKENIZER_BYTES = 1000  # for each vocabulary entry; a little more than was measured


@dataclass(frozen=True)
class Draft:
    """A model of handles, and what it needs."""

    model: Any
    store: Store
    survey: Survey
    footprint: Footprint
    needs: Needs

    @classmethod
    def of(cls, name: str, model: Any, store: Store, context: int | None = None) -> "Draft":
        found, footprint = survey(model), footprint_of(model)
        needs = describe(name, model, found, footprint, context)
        return cls(model, store, found, footprint, needs)

    def start(
        self,
        budget: Budget,
        files: list[LocalFile],
        ctx_size: int | None = None,
        stored_dtype: torch.dtype | None = None,
    ) -> None:
        runtime = Runtime(self.store, self.survey, self.footprint, self.needs, budget, files)
        runtime.attach(self.model, ctx_size, stored_dtype)
        runtime.fill()


class Opening:
    """A checkpoint whose headers are read and checked. Takes the arguments of `offload.load`."""

    def __init__(
        self, model: str | os.PathLike[str], threads: int | None = None, **keywords: Any
    ) -> None:
        self._options = options = sort_options(**keywords)
        self.level = prepare_kernels(threads)
        self.folder, filename = locate(model, options.hub)
        config = architecture.read_config(
            self.folder, options.config, options.trusts_code, options.config_overrides
        )
        self.model_class, self.config = architecture.resolve_class(
            self.folder, config, options.model_class, options.trusts_code
        )
        filename = filename or getattr(config, "transformers_weights", None)
        self._filenames = [filename] if filename else options.filenames
        self.checkpoint = read_checkpoint(self.folder, self._filenames)
        self.context = context_limit(self.config) if self.model_class.can_generate() else None
        if self.context and options.ctx_size and options.ctx_size > self.context:
            raise UsageError(
                f"A context of {options.ctx_size} tokens is more than the {self.context} that "
                f"{self.folder.name} was built for."
            )
        self.context = options.ctx_size or self.context
        self._planned_context = options.ctx_size

    @cached_property
    def tokenizer(self) -> Any:
        source, options = self.folder.source()
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                source, trust_remote_code=self._options.trusts_code, **options
            )
        except Exception as error:  # each tokenizer fails in its own way
            raise CheckpointError(
                f"Cannot load the tokenizer of {self.folder.name}: {first_line(error)}"
            ) from error
        # Without its files, transformers makes a tokenizer that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 2:
            raise CheckpointError(f"{self.folder.name} has no tokenizer files.")
        return tokenizer

    def require_text_model(self) -> None:
        if not self.model_class.can_generate() or self.model_class.main_input_name != "input_ids":
            raise UsageError(
                f"{self.model_class.__name__} does not answer text. Use offload.load in Python."
            )

    def expect_prompt(self, tokens: int) -> None:
        """Before planning: the budget must hold this prompt, and the start of its answer."""
        if tokens + _LEAST_ANSWER > DEFAULT_CONTEXT and not self._options.ctx_size:
            self._planned_context = min(tokens + _LEAST_ANSWER, self.context or 2**31)

    @cached_property
    def needs(self) -> Needs:
        return self._build(has_data=False).needs

    def plan(self, loads_next: bool = False, refresh: bool = False) -> Plan:
        """Unless it `loads_next`, a budget is taken as given, even if this machine lacks it."""
        needs = self.needs
        budget = budget_for(needs, self.ram, is_real=loads_next)
        # Probing never takes more memory than the model itself would.
        room = min(budget.limit - budget.outside - needs.overhead, needs.demand.total)
        rates = probe(self.level, self.folder.path, self.checkpoint.local_files, room, refresh)
        return make_plan(needs, budget, rates)

    def download(self) -> None:
        if not self.checkpoint.is_local:
            budget_for(self.needs, self.ram)
            self.folder.download(self.checkpoint.files)
            self.checkpoint = read_checkpoint(self.folder, self._filenames)

    def load(self) -> Any:
        self.download()
        draft = self._build(has_data=True)
        budget = budget_for(draft.needs, self.ram)
        read_small_tensors(draft.model)
        stored = None if self._options.dtype else architecture.stored_dtype(self.checkpoint)
        draft.start(budget, self.checkpoint.local_files, self._options.ctx_size, stored)
        return draft.model

    @cached_property
    def ram(self) -> Size | ProcessSize | None:
        """The rest of the process is measured once, so that the plan and the load agree."""
        if not isinstance(ram := self._options.ram, ProcessSize):
            return ram
        vocabulary = getattr(self.config.get_text_config(decoder=True), "vocab_size", None) or 0
        trim_heap()
        to_come = 0 if "tokenizer" in vars(self) else _TOKENIZER_BYTES * vocabulary
        return replace(ram, outside=process_bytes() + to_come)

    def _build(self, has_data: bool) -> Draft:
        options, store = self._options, Store(self.level, has_data)
        stored = architecture.stored_dtype(self.checkpoint)
        keywords = {
            "dtype": options.dtype or architecture.fastest_dtype(stored, self.level),
            # The other ways of running experts would copy all of a layer's at once.
            "experts_implementation": "eager",
        } | options.for_transformers
        if self.model_class.can_generate() and "generation_config" not in keywords:
            keywords["generation_config"] = architecture.read_generation_config(self.folder)
        model = skeleton.build(self.model_class, self.config, self.checkpoint, store, keywords)
        return Draft.of(self.folder.name, model, store, self._planned_context)


def prepare_kernels(threads: int | None) -> Level:
    require_count("threads", threads)
    level = choose_level()
    native.warn_if_missing()
    use_threads(threads)
    return level


def budget_for(
    needs: Needs, ram: Size | ProcessSize | None, is_real: bool = True, freed: int = 0
) -> Budget:
    """Refuses a budget that cannot work. Names any other open model that is in the way."""
    if open_runtimes():
        gc.collect()  # a model that was dropped is in a reference cycle
    budget = make_budget(ram, needs.most if is_real else None, freed)
    is_short = budget.margin is not None and needs.most > budget.limit - budget.outside
    others = [(each.needs.name, each.stats().resident_bytes) for each in open_runtimes()]
    holders = " and ".join(f"{name} holds {format_size(size)}" for name, size in others if size)
    advice = f"{holders}: free it with offload.close(model)." if holders and is_short else ""
    try:
        require_room(needs, budget)
    except BudgetError as error:
        raise BudgetError(f"{error} {advice}".strip(), error.least_bytes) from None
    if advice and is_real:
        logging.getLogger("offload").warning(f"{needs.name} will be slower while {advice}")
    return budget
