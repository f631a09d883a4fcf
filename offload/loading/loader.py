"""The steps from a checkpoint's name to a running model. Every check precedes the long work."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from offload.activations.context import context_limit
from offload.base.errors import UsageError
from offload.base.notices import say_once
from offload.base.sizes import ProcessSize, Size
from offload.engine.inventory import take_inventory
from offload.engine.runtime import Extensions, start_runtime
from offload.engine.settings import RunSettings
from offload.experts.layer import ExpertLayer
from offload.experts.profile import find_rare, fingerprint_of
from offload.formats.encodings import QuantType
from offload.formats.layouts import LAYOUTS
from offload.hybrid.planning.gpu_use import GpuUse
from offload.hybrid.planning.needs import Needs
from offload.hybrid.planning.pass_seconds import PassSeconds
from offload.hybrid.planning.plan import Plan
from offload.hybrid.planning.planner import make_plan
from offload.kernels.unpacking import require_readable
from offload.loading import architecture
from offload.loading.adapter_files import AdapterFiles
from offload.loading.base_record import BaseRecord
from offload.loading.budgets import budget_for, choose_use, rates_for
from offload.loading.drafting import Drafting
from offload.loading.hardware import (
    Hardware,
    prepare_kernels,
)
from offload.loading.mirroring import Mirroring
from offload.loading.model_spec import ModelSpec
from offload.loading.needs import DEFAULT_CONTEXT
from offload.loading.options import NGRAM, require_count, sort_options
from offload.loading.quantizer import Quantizer
from offload.loading.skeleton import Skeleton
from offload.loading.source import open_source
from offload.machine.cpu import use_threads
from offload.machine.description import Card, Machine
from offload.machine.rates import Rates
from offload.machine.system import is_on_windows_drive, process_bytes, trim_heap
from offload.memory.budget import Budget
from offload.memory.paging.stripes import Scratch
from offload.neurons.bundler import Bundler
from offload.neurons.feed_forward import FeedForward, find_feed_forwards
from offload.neurons.profile import QUANT_TYPE as PREDICTOR_QUANT_TYPE
from offload.storage.checkpoint import Checkpoint
from offload.storage.files import LocalFile
from offload.tensor.operators import new_context

_LEAST_ANSWER = 32
_HUB_OPTIONS_OF_A_DRAFT = ("token", "cache_dir", "local_files_only")
_TOKENIZER_BYTES = 1000  # for each vocabulary entry; a little more than was measured


class Loader:
    """A checkpoint whose headers are read and checked. Takes the arguments of `offload.load`."""

    predict_pass: Callable[[int], float]  # once it is loaded with a draft

    def __init__(
        self,
        model: str | os.PathLike[str],
        threads: int | None = None,
        machine: Machine | None = None,
        **keywords: Any,
    ) -> None:
        options = sort_options(**keywords)
        self.adapter = AdapterFiles.named_in(options)
        trained_on = self.adapter.base if self.adapter else None
        self._options = options = trained_on.with_its_settings(options) if trained_on else options
        self._name = model
        require_count("threads", threads)
        self.isa = replace(prepare_kernels(threads), rounds=options.dtype is not torch.float32)
        self._hardware = Hardware(self.isa, options.gpu, machine, options.cxl)
        use_threads(threads)  # again, since the tier may have taken a socket's cores
        self._hardware.check_request()
        self._sketches: dict[tuple[torch.dtype, Card | None], Needs] = {}
        self._decided: tuple[Needs, GpuUse | None] | None = None
        self.source = source = open_source(model, options)
        self.folder, self.config, self.model_class = (
            source.folder,
            source.config,
            source.model_class,
        )
        encodings = {tensor.encoding for tensor in self.checkpoint.tensors.values()}
        self._quant_types = [each for each in encodings if isinstance(each, QuantType)]
        require_readable(self.folder.name, self._quant_types)
        quantization = options.quantization
        if trained_on:
            trained_on.require_same_weights(self.checkpoint, self.is_packed)
            quantization = trained_on.quantization_for(options, self.is_packed)
        self._quantizer = quantization and Quantizer(quantization, self._rare_experts)
        self.context = context_limit(self.config) if self.model_class.can_generate() else None
        if self.context and options.ctx_size and options.ctx_size > self.context:
            raise UsageError(
                f"A context of {options.ctx_size} tokens is more than the {self.context} that "
                f"{self.folder.name} was built for."
            )
        self.context = options.ctx_size or self.context
        self._planned_context = options.ctx_size
        self.avoids_float16 = False
        self._preferred: torch.dtype | None = None
        self._bundler = options.profile and Bundler(
            options.profile,
            options.sparsity,
            self.folder.name,
            self.bare_model(),
            self.checkpoint,
        )
        self.draft, self.drafting = options.draft, None
        if options.draft and not self.model_class.can_generate():
            raise UsageError(
                f"{self.model_class.__name__} does not generate, so it takes no draft."
            )
        if options.draft and options.draft != NGRAM:
            shared = {name: getattr(options.hub, name) for name in _HUB_OPTIONS_OF_A_DRAFT}
            shared |= {"trust_remote_code": options.trusts_code, "fuse": options.fuses, "cxl": 0}
            self.drafting = Drafting(
                source, partial(Loader, options.draft, threads, machine, **shared)
            )

    @property
    def scratch(self) -> Scratch:
        return self._options.scratch

    @property
    def checkpoint(self) -> Checkpoint:
        return self.source.checkpoint

    @property
    def files(self) -> list[LocalFile]:
        """Those that weights are read from, the busiest first."""
        maker = self._quantizer or self._bundler
        return (maker.files if maker else []) + self.checkpoint.local_files

    @cached_property
    def tokenizer(self) -> Any:
        return self.adapter.tokenizer(self.source) if self.adapter else self.source.tokenizer()

    def require_text_model(self) -> None:
        if not self.model_class.can_generate() or self.model_class.main_input_name != "input_ids":
            raise UsageError(
                f"{self.model_class.__name__} does not answer text. Use offload.load in Python."
            )

    def bare_model(self) -> Any:
        """In float32, and without data."""
        return self._build(torch.float32, has_data=False)[0]

    def stored_model(self) -> Any:
        """In float32. It cannot run, but its weights can be read, straight from the files."""
        return self._build(torch.float32, has_data=True)[0]

    def feed_forwards(self) -> list[FeedForward]:
        return find_feed_forwards(self.bare_model(), self.folder.name)

    def expect_prompt(self, tokens: int) -> None:
        """Before planning: the budget must hold this prompt, and the start of its answer."""
        if tokens + _LEAST_ANSWER > DEFAULT_CONTEXT and not self._options.ctx_size:
            self._planned_context = min(tokens + _LEAST_ANSWER, self.context or 2**31)

    @property
    def needs(self) -> Needs:
        return self._decide(is_real=False)[0]

    @property
    def gpu_use(self) -> GpuUse | None:
        return self._decide(is_real=False)[1]

    def pass_seconds(self, budget: Budget | None = None) -> PassSeconds:
        """The probe needs room, so this comes before `load`."""
        needs, use = self._decide(is_real=True)
        budget = budget or self._require_budget()
        return PassSeconds(needs, budget, self._rates(budget), use)

    def plan(self, loads_next: bool = False, refresh: bool = False) -> Plan:
        """Unless it `loads_next`, a budget is taken as given, even if this machine lacks it."""
        needs, use = self._decide(loads_next)
        budget, machine = self._budget(needs, use, loads_next), self._hardware.machine
        plan = make_plan(needs, budget, self._rates(budget, refresh), use)
        return replace(
            self.drafting.shown_in(plan) if self.drafting else plan,
            model=self.folder.name,
            draft=self.drafting.name if self.drafting else self.draft,
            machine=machine.name if machine else None,
            no_gpu_reason=self._hardware.no_gpu_reason,
        )

    def outline(self, is_real: bool) -> tuple[ModelSpec, GpuUse | None, Budget, Rates, str | None]:
        """For a plan of training: a model without data, its budgets, and the machine's rates and
        name."""
        needs, use = self._decide(is_real)
        card, budget = use.card if use else None, self._budget(needs, use, is_real)
        spec = self._model_spec(self._dtype(card, bool(use and use.holds_activations)), card, False)
        rates, machine = self._rates(budget), self._hardware.machine
        return spec, use, budget, rates, machine.name if machine else None

    @property
    def is_packed(self) -> bool:
        return bool(self._quant_types)

    @property
    def has_to_quantize(self) -> bool:
        """After planning."""
        return bool(self._quantizer and not self._quantizer.files)

    @property
    def saved_dtype(self) -> torch.dtype:
        """For a model that was trained: the one that was asked for, or its master weights'."""
        return self._options.dtype or torch.float32

    def prefer_dtype(self, dtype: torch.dtype) -> None:
        """Before planning: takes the place of the fastest one."""
        self._preferred = dtype

    def download(self) -> None:
        if not self.checkpoint.is_local:
            self._require_budget()
            self.source.download()
        if self.drafting:
            self._require_budget()
            self.drafting.download()

    def load(
        self,
        budget: Budget | None = None,
        extensions: Extensions | None = None,
        is_draft: bool = False,
    ) -> Any:
        self.download()
        files = self.checkpoint.local_files
        if files and is_on_windows_drive(files[0].path):
            logging.getLogger("offload").warning(
                f"{self.folder.name} is on a Windows drive, which WSL2 reads far more slowly "
                "than its own. Copy it under your Linux home folder."
            )
        if self._quantizer:  # it takes minutes, so a budget that cannot work is refused first
            self._require_budget()
        use = self._decide(is_real=True)[1] if self._card else None
        card = use.card if use else None
        dtype = self._dtype(card, bool(use and use.holds_activations))
        spec = self._model_spec(dtype, card, has_data=True)
        budget = budget or self._budget(spec.needs, use, is_real=True)
        skips = any(each.skips for each in spec.inventory.bundled)
        # The probe needs room, so it comes before the weights.
        rates = self._rates(budget) if self.draft or skips else None
        if rates and self.draft:
            self.predict_pass = PassSeconds(self.needs, budget, rates, self.gpu_use)
        stored = None if self._options.dtype else self._stored_dtype
        # A changed weight stays in memory only if all of them could.
        widened = sum(each.nbytes for each in spec.model.parameters())
        pages_writes = self._options.trains or spec.needs.most + widened > budget.usable
        profile = None
        if path := self._options.expert_profile:
            layers = self._stored_experts().values() if self._quantizer else spec.inventory.layers
            profile = path, fingerprint_of(list(dict.fromkeys(layers)))
        if self.drafting:  # before the process is measured
            self.drafting.load()
        files = self.files
        if self._mirroring:
            self._mirroring.start()
            files += self._mirroring.copies
        settings = replace(
            spec.settings,
            pages_writes=pages_writes,
            stored_dtype=stored,
            expert_profile=profile,
            is_draft=is_draft,
        )
        parts = replace(spec, settings=settings).assemble(self._hardware, budget, use, files)
        base = BaseRecord.of(
            os.fspath(self._name),
            self.checkpoint,
            self._options,
            self.is_packed,
            self._quantizer.applied if self._quantizer else None,
        )
        draft = self.drafting.runtime if self.drafting else None
        start_runtime(spec.model, parts, settings, extensions or Extensions(), draft, base)
        if rates and skips and parts.neurons:
            parts.neurons.expect_drive(rates.request_bytes)
        return spec.model

    @property
    def _stored_dtype(self) -> torch.dtype:
        return architecture.stored_dtype(self.checkpoint, self.config)

    @cached_property
    def ram(self) -> Size | ProcessSize | None:
        """The rest of the process is measured once, so that the plan and the load agree."""
        if not isinstance(ram := self._options.ram, ProcessSize):
            return ram
        vocabulary = getattr(self.config.get_text_config(decoder=True), "vocab_size", None) or 0
        to_come = 0 if "tokenizer" in vars(self) else _TOKENIZER_BYTES * vocabulary
        if self._card and (self.gpu_use or (self.drafting and self.drafting.is_on_gpu)):
            to_come += self._hardware.host_bytes_to_come
        trim_heap()
        return replace(ram, outside=process_bytes() + to_come)

    @cached_property
    def _card(self) -> Card | None:
        names = ", ".join(sorted(each.name for each in self._quant_types if each not in LAYOUTS))
        obstacle = names and f"offload has no GPU kernels for {names} weights."
        return self._hardware.find_card(self._options.ram, lambda: self._sketch().least, obstacle)

    def _decide(self, is_real: bool) -> tuple[Needs, GpuUse | None]:
        """The first answer stands, so that the plan and the load agree."""
        if self._decided is None:
            use = None
            if (card := self._card) and (card := self._beside_draft(card)):
                needs = self._sketch(card, is_on_gpu=True)
                use = choose_use(self._hardware, card, needs, self._options.ram, is_real)
                lacks_triton = use is not None and not self._test_gpu(needs)
                # Without Triton the CPU decodes, and its activations are best kept beside it.
                trains = self._options.trains or self.avoids_float16
                leaves_gpu = lacks_triton and not (self._options.gpu.is_named or trains)
                if use and (leaves_gpu or not use.holds_activations):
                    needs = self._sketch(card)
                    use = choose_use(self._hardware, card, needs, self._options.ram, is_real, False)
                use = use and replace(use, lacks_triton=lacks_triton)
            self._decided = (use.needs if use else self._sketch(), use)
        return self._decided

    def _test_gpu(self, needs: Needs) -> bool:
        """Whether Triton takes all of the model's formats, those of its predictors included."""
        skips = bool(self._bundler and self._options.sparsity)
        predictors = [PREDICTOR_QUANT_TYPE] if skips and needs.unpacks else []
        return self._hardware.test_gpu([*needs.quant_types, *predictors], skips)

    def _beside_draft(self, card: Card) -> Card | None:
        if not self.drafting:
            return card
        request, least = self._options.gpu, None
        if not self._options.drafts_alone_on_gpu:
            least = GpuUse(self._sketch(card, True), card, Budget(0, 0), request.is_named).least
        asked = {
            "gpu": request.size,
            "device": self._hardware.device_name,
        }
        card_left = self.drafting.share(card, least, request.is_named, **asked)
        self._sketches.clear()
        if card_left is None:
            self._hardware.no_gpu_reason = "The draft has it." if self.drafting.is_on_gpu else None
        return card_left

    def _rates(self, budget: Budget, refresh: bool = False) -> Rates:
        needs, use = self._decide(is_real=True)
        rates = rates_for(self._hardware, needs, budget, use, self.folder.path, self.files, refresh)
        if rates.drive and self.checkpoint.is_local and self._mirroring:
            return replace(rates, drive=rates.drive * self._mirroring.gain)
        return rates

    @cached_property
    def _mirroring(self) -> Mirroring | None:
        places = self._options.mirrors
        return Mirroring(self.checkpoint.local_files, places) if places else None

    def _require_budget(self) -> Budget:
        return self._budget(*self._decide(is_real=True), is_real=True)

    def _budget(self, needs: Needs, use: GpuUse | None, is_real: bool) -> Budget:
        needs = use.ram_needs if use else needs
        budget = budget_for(needs, self.ram, is_real, machine=self._hardware.machine)
        return self._hardware.with_cxl(budget, needs, is_real, self._options.trains)

    def _dtype(self, card: Card | None, is_on_gpu: bool) -> torch.dtype:
        asked = self._options.dtype or self._preferred
        stored = torch.bfloat16 if self._quantizer else self._stored_dtype
        if card and not card.has_bf16 and asked is torch.bfloat16:
            say_once(f"{card.name} has no bfloat16, so activations are float32.")
            return torch.float32
        has_bf16 = (is_on_gpu or self._hardware.cpu_has_bf16) and (not card or card.has_bf16)
        # Gradients underflow in float16.
        has_float16 = is_on_gpu and not (self._options.trains or self.avoids_float16)
        return asked or architecture.fastest_dtype(stored, has_bf16, has_float16=has_float16)

    def _sketch(self, card: Card | None = None, is_on_gpu: bool = False) -> Needs:
        if (key := (self._dtype(card, is_on_gpu), card)) not in self._sketches:
            self._sketches[key] = self._model_spec(*key, has_data=False).needs
        return self._sketches[key]

    def _model_spec(self, dtype: torch.dtype, card: Card | None, has_data: bool) -> ModelSpec:
        model, context, trainable = self._build(dtype, has_data)
        options = self._options
        settings = RunSettings(
            options.scratch,
            options.fuses,
            options.kv_cache_mode,
            options.ctx_size,
            options.trains,
            trainable,
        )
        if self._quantizer:
            self._quantizer.apply(model, self.checkpoint, has_data)
        bundled = []
        if self._bundler:  # it takes a while, so a budget that cannot work is refused first
            budget = self._require_budget() if has_data else None
            room = budget.usable - self.needs.overhead if budget else None
            bundled = self._bundler.apply(model, self.checkpoint, room)
        made = ModelSpec.of(
            self.folder.name, model, context, settings, card, self._planned_context, bundled
        )
        return replace(made, needs=self.drafting.added_to(made.needs)) if self.drafting else made

    def _build(self, dtype: torch.dtype, has_data: bool) -> Skeleton:
        # For calls that offload does not take over: the other ways copy all of a layer's experts.
        keywords = {"dtype": dtype, "experts_implementation": "eager"}
        keywords |= self._options.for_transformers
        if self.model_class.can_generate() and "generation_config" not in keywords:
            keywords["generation_config"] = self.generation_config
        return self.source.build(new_context(self.isa, has_data), keywords)

    @cached_property
    def generation_config(self) -> Any:
        """The model's, or its adapter's. None if there is no file to take it from."""
        of_base = self.source.generation_config()
        if self.adapter is None:
            return of_base
        return self.adapter.generation_config(of_base, lambda: self.tokenizer)

    def _stored_experts(self) -> dict[str, ExpertLayer]:
        """By path, as the checkpoint has them. A profile is theirs, however they are quantized."""
        model = self.bare_model()
        paths = {module: path for path, module in model.named_modules()}
        return {paths[each.module]: layer for each, layer in take_inventory(model).expert_modules}

    def _rare_experts(self) -> dict[str, list[bool]]:
        path, layers = self._options.expert_profile, self._stored_experts()
        if not layers:
            raise UsageError(f"{self.folder.name} has no experts, so `quantize` takes one method.")
        is_rare = find_rare(path, list(dict.fromkeys(layers.values())))
        return {name: is_rare[layer.numbers].tolist() for name, layer in layers.items()}
