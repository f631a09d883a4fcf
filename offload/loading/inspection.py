"""The first step of loading: reads a checkpoint's headers, and checks the options against them.

planning.py has the second step, and loader.py the third. Every check precedes the long work.
"""

import logging
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from offload.activations.context import context_limit
from offload.base.errors import OffloadError, UsageError
from offload.config import DECLARED, MTP, NGRAM, NO_DRAFT, Options, PathName
from offload.formats.encodings import Encoding, QuantType
from offload.loading.adapter_files import AdapterFiles
from offload.loading.drafting import require_able_to_draft
from offload.loading.hardware import Hardware, open_hardware
from offload.loading.heads.mtp import open_mtp_head
from offload.loading.heads.mtp_layers import MODEL_TYPES
from offload.loading.heads.opening import open_head
from offload.loading.mmproj.source import with_projector
from offload.loading.options import ParsedOptions, parse_options
from offload.loading.processor import ImageProcessor
from offload.loading.skeleton import Skeleton
from offload.loading.source import Source, open_source
from offload.machine.description import Machine
from offload.machine.system import trim_heap
from offload.neurons.profiled import ProfiledModel
from offload.storage.checkpoint import Checkpoint
from offload.tensor.operators import new_context

_FOR_TRANSFORMERS = ("attn_implementation", "generation_config", "key_mapping")


@dataclass(frozen=True)
class Inspection:
    """What a checkpoint is, with the options and the hardware that it was checked against."""

    model: str  # as the user named it
    options: Options
    parsed: ParsedOptions  # with the quantization that the adapter was trained over
    hardware: Hardware
    source: Source
    adapter: AdapterFiles | None
    encodings: frozenset[Encoding]  # of the weights as the checkpoint stores them
    context: int | None  # the most tokens of a text
    profiled: ProfiledModel | None = None  # given a profile of the neurons
    draft: "Inspection | None" = None  # given a draft that is a model or a head
    unasked_head: "Inspection | None" = None  # It becomes the draft if the plan shows that it pays.

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def quant_types(self) -> frozenset[QuantType]:
        return frozenset(each for each in self.encodings if isinstance(each, QuantType))

    @property
    def config(self) -> Any:
        return self.source.config

    @property
    def checkpoint(self) -> Checkpoint:
        return self.source.checkpoint

    @property
    def is_local(self) -> bool:
        """Whether the weights, and those of the draft, need no download."""
        return self.checkpoint.is_local and (self.draft is None or self.draft.is_local)

    @cached_property
    def tokenizer(self) -> Any:
        """The adapter's or the model's. It takes much memory, so it is read on first use."""
        return self.adapter.tokenizer(self.source) if self.adapter else self.source.tokenizer()

    @property
    def holds_tokenizer(self) -> bool:
        """Whether the tokenizer is in memory, where measuring the process would count it."""
        return "tokenizer" in vars(self)

    @cached_property
    def generation_config(self) -> Any:
        """The adapter's or the model's, or None if there is no file to take it from."""
        of_base = self.source.generation_config()
        if self.adapter is None:
            return of_base
        return self.adapter.generation_config(of_base, lambda: self.tokenizer)

    def image_processor(self) -> ImageProcessor:
        """Opens the processor, or raises UsageError with why the model takes no images."""
        processor, pixels = self.source.processor(lambda: self.tokenizer), self.options.image_pixels
        return ImageProcessor(processor, self.source.model_class, self.config, pixels)

    def with_head(self) -> "Inspection":
        """Returns it as if its `unasked_head` had been asked for."""
        changed = replace(self, options=replace(self.options, draft=MTP), draft=self.unasked_head)
        vars(changed).update(vars(self) | vars(changed))  # This keeps the cached properties.
        return changed

    def require_text_model(self) -> None:
        model_class = self.source.model_class
        if not model_class.can_generate() or model_class.main_input_name != "input_ids":
            raise UsageError(
                f"{model_class.__name__} does not answer text. Use offload.load in Python."
            )

    def build(self, dtype: torch.dtype = torch.float32, has_data: bool = False) -> Skeleton:
        """Builds the model as stored. It cannot run, but with data its weights can be read."""
        # For calls that offload does not take over: the other ways copy all of a layer's experts.
        keywords = {"dtype": dtype, "experts_implementation": "eager"}
        keywords |= {k: v for k, v in self.options.given().items() if k in _FOR_TRANSFORMERS}
        if self.source.model_class.can_generate() and "generation_config" not in keywords:
            keywords["generation_config"] = self.generation_config
        return self.source.build(new_context(self.hardware.isa, has_data), keywords)


def inspect_model(
    model: PathName, options: Options, machine: Machine | None = None, covers_process: bool = False
) -> Inspection:
    """Reads no weights. `machine` is one to plan for in place of this one. With `covers_process`,
    the RAM budget is for the whole process, as on the command line."""
    parsed = parse_options(options, covers_process)
    adapter = AdapterFiles.named_in(options)
    trained_on = adapter.base if adapter else None
    if trained_on:
        options = trained_on.with_its_settings(options)
    hardware = open_hardware(options, parsed, machine)
    source = with_projector(open_source(model, options))
    encodings = {tensor.encoding for tensor in source.checkpoint.tensors.values()}
    is_quantized = any(isinstance(each, QuantType) for each in encodings)
    if trained_on:
        trained_on.require_same_weights(source.checkpoint, is_quantized)
        quantization = trained_on.quantization_for(parsed, is_quantized)
        parsed = replace(parsed, quantization=quantization)
    context = _context_of(source, options.ctx_size)
    found = Inspection(
        os.fspath(model), options, parsed, hardware, source, adapter, frozenset(encodings), context
    )
    if parsed.profile:
        sparsity, bare = float(options.sparsity or 0), found.build().model
        profiled = ProfiledModel(parsed.profile, sparsity, found.name, bare, found.checkpoint)
        found = replace(found, profiled=profiled)
    if options.has_draft and not source.model_class.can_generate():
        raise UsageError(f"{source.model_class.__name__} does not generate, so it takes no draft.")
    if options.draft and os.fspath(options.draft) not in (NGRAM, NO_DRAFT):
        return replace(found, draft=_inspect_draft(options.draft, found, machine))
    if options.draft is None and not (options.train or options.profile):
        return replace(found, unasked_head=_find_head(found, machine))
    return found


def _inspect_draft(name: PathName, target: Inspection, machine: Machine | None) -> Inspection:
    options = _options_of_draft(target.options)
    if head := open_head(name, target.source, options):
        return _inspect_head(head, options, machine)
    draft = inspect_model(name, options, machine)
    require_able_to_draft(draft.source, target.source, lambda: draft.build().model)
    trim_heap()
    return draft


def _find_head(target: Inspection, machine: Machine | None) -> Inspection | None:
    """Nobody has asked for the head, so one that offload does not understand is left alone."""
    generates = target.source.model_class.can_generate()
    if not generates or target.config.get_text_config(decoder=True).model_type not in MODEL_TYPES:
        return None
    try:
        head = open_mtp_head(target.source, may_download=False)
    except OffloadError as error:
        logging.getLogger("offload").debug(f"The head is not used: {error}")
        return None
    return _inspect_head(head, _options_of_draft(target.options), machine) if head else None


def _inspect_head(head: Source, options: Options, machine: Machine | None) -> Inspection:
    parsed = parse_options(options)
    hardware = open_hardware(options, parsed, machine)
    encodings = frozenset(tensor.encoding for tensor in head.checkpoint.tensors.values())
    return Inspection(head.name, options, parsed, hardware, head, None, encodings, None)


def _options_of_draft(options: Options) -> Options:
    shared = {k: v for k, v in options.given().items() if DECLARED[k].for_draft}
    return Options(gpu=0, cxl=0, draft=NO_DRAFT, **shared)


def read_tokenizer(model: PathName, options: Options) -> Any:
    """Returns the tokenizer that an inspection would have, and leaves the hardware alone."""
    parse_options(options)
    adapter, source = AdapterFiles.named_in(options), open_source(model, options)
    return adapter.tokenizer(source) if adapter else source.tokenizer()


def _context_of(source: Source, asked: int | None) -> int | None:
    limit = context_limit(source.config) if source.model_class.can_generate() else None
    if limit and asked and asked > limit:
        raise UsageError(
            f"A context of {asked} tokens is more than the {limit} that {source.folder.name} was "
            "built for."
        )
    return asked or limit
