"""Where a model comes from: a transformers checkpoint, or a GGUF file."""

import inspect
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from offload.base.collector import without_collection
from offload.base.errors import CheckpointError, UsageError, one_line
from offload.base.notices import say_once
from offload.config import Options
from offload.integrations.model_classes import class_chosen_by, stacks_experts
from offload.integrations.quiet import quiet_transformers
from offload.loading import architecture, skeleton
from offload.loading.failures import MALFORMED, failing_as
from offload.loading.folding import FoldedExperts
from offload.loading.gguf import ollama
from offload.loading.gguf.agreement import check_given_config
from offload.loading.gguf.config import config_of, vocabulary_settings
from offload.loading.gguf.families.table import family_of
from offload.loading.gguf.generation import generation_config_of
from offload.loading.gguf.hadamard import rotations_of
from offload.loading.gguf.matching import Wanted, match_tensors
from offload.loading.gguf.metadata import Metadata
from offload.loading.gguf.rotated_experts import rotate_experts
from offload.loading.gguf.tensors import KeepStoredWeights, make_tensors, rotated_stacks
from offload.loading.gguf.tokenizer import is_splitting_unstated, tokenizer_of
from offload.loading.linear_experts import LinearExperts
from offload.loading.new_heads import NewHead, has_task_head, settings_of_head
from offload.loading.options import hub_options
from offload.loading.processor import read_processor, require_vision
from offload.loading.rearranged import tensor_of
from offload.storage.assembly import Assembly
from offload.storage.checkpoint import Checkpoint, locate, read_checkpoint, weight_filenames
from offload.storage.files import StoredTensor
from offload.storage.folder import TOKENIZER_FILES, Folder
from offload.storage.gguf_files import choose_gguf, read_gguf
from offload.storage.gguf_scales import with_block_scales
from offload.storage.scaled.methods import method_of, with_scales
from offload.tensor.context import TensorContext

# A function that makes the model's tensors, by the names that transformers takes.
TensorFactory = Callable[[TensorContext], dict[str, torch.Tensor]]


class Source(ABC):
    """A checkpoint whose headers are read and checked, with its config and model class."""

    config: Any
    model_class: Any
    checkpoint: Checkpoint
    is_head = False  # whether it is a draft head, rather than a model of its own
    new_head = NewHead()

    def __init__(self, folder: Folder, options: Options) -> None:
        self.folder, self.options = folder, options
        self._trusts_code = bool(options.trust_remote_code)
        self.tokenizer_folders: list[Folder] = []  # those from which a tokenizer has been loaded

    @property
    def name(self) -> str:
        return self.folder.name

    def download(self) -> None:
        self.folder.download(self.checkpoint.files)
        self._read()

    @abstractmethod
    def build(self, context: TensorContext, keywords: dict[str, Any]) -> skeleton.Skeleton:
        """Builds a model of offloaded tensors. The keywords are for `from_pretrained`."""

    @abstractmethod
    def tokenizer(self) -> Any: ...

    @abstractmethod
    def generation_config(self) -> Any: ...

    def processor(self, tokenizer: Callable[[], Any]) -> Any:
        """Returns transformers' processor, or raises UsageError if the model takes no images."""
        require_vision(self.name, self.model_class, self.config)
        return read_processor(self.folder, self.config, tokenizer())

    @abstractmethod
    def _read(self) -> None: ...

    def _build_from(
        self, make_tensors: TensorFactory, context: TensorContext, keywords: dict[str, Any]
    ) -> skeleton.Skeleton:
        given = self.model_class, self.config, self.folder, make_tensors, context, keywords
        model = skeleton.build(*given, self.is_head, self.new_head)
        if context.has_data and self.checkpoint.is_local:
            self.folder.mark_loaded()
        return model

    @cached_property
    def _base(self) -> Folder | None:
        """The folder of the model whose config the user has named, if any."""
        if not isinstance(named := self.options.config, str | os.PathLike):
            return None
        return locate(named, hub_options(self.options, is_for_another=True)).folder

    def _given_config(self) -> Any:
        if self._base:
            return architecture.parse_config(self._base, self._trusts_code)
        return self.options.config

    def tokenizer_in(self, folder: Folder) -> Any:
        folder.prefetch(TOKENIZER_FILES)
        load = partial(AutoTokenizer.from_pretrained, trust_remote_code=self._trusts_code)
        try:
            tokenizer = folder.load_with(load)
        except Exception as error:  # each tokenizer fails in its own way
            raise CheckpointError(
                f"Cannot load the tokenizer of {folder.name}: {one_line(error)}"
            ) from error
        # Without its files, transformers makes a tokenizer that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 2:
            raise CheckpointError(f"{folder.name} has no tokenizer files.")
        tokenizer.chat_template = tokenizer.chat_template or _processor_template(folder)
        if folder not in self.tokenizer_folders:
            self.tokenizer_folders.append(folder)
        return tokenizer


def _processor_template(folder: Folder) -> str | dict[str, str] | None:
    """Returns the chat template in a processor's JSON files, in the order that it prefers them.
    The tokenizer has already looked at chat_template.jinja and additional_chat_templates/."""
    for filename in ("processor_config.json", "chat_template.json"):
        if (path := folder.fetch(filename)) is None:
            continue
        with failing_as(f"Cannot read the chat template in {path}", *MALFORMED):
            template = json.loads(path.read_bytes()).get("chat_template")
            if isinstance(template, list):
                template = {each["name"]: each["template"] for each in template}
        if template:
            return template
    return None


@without_collection()
def open_source(model: str | os.PathLike[str], options: Options) -> Source:
    folder, filename, gguf, tag = locate(model, hub_options(options))
    gguf = options.gguf_file or gguf
    if tag and (gguf or filename):
        raise UsageError(f"{gguf or filename} is one file, so there is no :{tag} to choose.")

    def open_it() -> Source:
        chosen = gguf
        if not (gguf or filename) and (tag or not folder.find(_filenames(options))):
            chosen = choose_gguf(folder, tag)
        if chosen:
            return GgufSource(folder, chosen, options)
        return TransformersSource(folder, filename, options)

    try:
        return open_it()
    except CheckpointError as error:
        if not (folder.reconnect() or folder.fall_back(error)):
            raise
    return open_it()


def _filenames(options: Options) -> list[str]:
    return weight_filenames(options.variant, options.use_safetensors)


class TransformersSource(Source):
    """A folder of safetensors or pickled weights, with a config.json."""

    _folded: FoldedExperts | None

    def __init__(self, folder: Folder, filename: str | None, options: Options) -> None:
        super().__init__(folder, options)
        own = folder.fetch("config.json") if self._trusts_code else None
        if own and own.is_file() and b'"auto_map"' in own.read_bytes():
            folder.prefetch(("*.py",))
        config = self._given_config() or architecture.parse_config(folder, self._trusts_code)
        config = architecture.override(config, options.config_overrides)
        self._quantization = architecture.take_quantization(config)
        if self._quantization:
            method_of(folder.name, self._quantization)
        self.model_class, self.config = architecture.resolve_class(
            folder, config, options.model_class, self._trusts_code
        )
        if self.config is not config and not self.model_class.can_generate():
            settings = settings_of_head(options.config_overrides, self.config)
            self.config = architecture.override(self.config, settings)
        self.new_head = NewHead.of(options, self.model_class, config.architectures)
        filename = filename or getattr(config, "transformers_weights", None)
        self._linear_experts = LinearExperts(self.model_class, self.config)
        self._filenames = [filename] if filename else _filenames(options)
        self._read()

    def build(self, context: TensorContext, keywords: dict[str, Any]) -> skeleton.Skeleton:
        if folded := self._folded:
            make = partial(self._offloaded_tensors, folded.tensors)
            try:
                with folded:
                    return self._build_from(make, context, keywords)
            except CheckpointError:  # any real fault shows again below, under its own names
                self._folded = None
        make = partial(self._offloaded_tensors, self.checkpoint.tensors)
        return self._build_from(make, context, keywords)

    def _offloaded_tensors(
        self, tensors: dict[str, StoredTensor], context: TensorContext
    ) -> dict[str, torch.Tensor]:
        made: dict[str, torch.Tensor] = {}
        for key, tensor in tensors.items():
            is_turned = isinstance(tensor.extent.file, Assembly) and key.endswith(self._by_input)
            offloaded = tensor_of(context, tensor)
            made[key] = offloaded.t() if is_turned else offloaded
        is_quantized = any(isinstance(each.extent.file, Assembly) for each in tensors.values())
        return self._linear_experts.stacked(made) if is_quantized else made

    def tokenizer(self) -> Any:
        return self.tokenizer_in(self.folder)

    def generation_config(self) -> Any:
        return architecture.read_generation_config(self.folder)

    @cached_property
    def _by_input(self) -> tuple[str, ...]:
        """The weights of GPT-2's Conv1D layers, which quantizers store as nn.Linear's."""
        if not hasattr(inspect.getmodule(self.model_class), "Conv1D"):
            return ()
        with torch.device("meta"), quiet_transformers():
            modules = self.model_class(self.config).base_model.named_modules()
        return tuple(f"{path}.weight" for path, each in modules if isinstance(each, Conv1D))

    def _read(self) -> None:
        checkpoint = read_checkpoint(self.folder, self._filenames)
        self._use(with_scales(checkpoint, self._quantization))

    def _use(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        is_stacked = stacks_experts(self.model_class)
        self._folded = FoldedExperts(self.checkpoint.tensors) if is_stacked else None


class GgufSource(Source):
    """A GGUF file, whose metadata gives the config and the tokenizer."""

    _wanted: list[Wanted] | None
    why_no_images = "If the model has a vision projector, name that file with --mmproj."

    def __init__(self, folder: Folder, filename: str, options: Options) -> None:
        super().__init__(folder, options)
        self.filename = filename
        self._read()
        metadata, overrides = self.metadata, options.config_overrides
        self.family = family = family_of(metadata)
        with quiet_transformers():
            if (config := self._given_config()) is None:
                config = config_of(metadata, family)
            else:
                config = architecture.override(config, {}).get_text_config(decoder=True)
                check_given_config(metadata, family, config)
                _require_text_generator(metadata.name, config)
                overrides = vocabulary_settings(metadata, family) | overrides
        config = architecture.override(config, overrides)
        architecture.take_quantization(config)
        asked = options.model_class or AutoModelForCausalLM
        self.model_class, self.config = architecture.resolve_class(
            self._base or folder, config, asked, self._trusts_code
        )
        self.config.architectures = [self.model_class.__name__]
        self.new_head = NewHead.of(options, self.model_class, saved_by=None)

    def build(self, context: TensorContext, keywords: dict[str, Any]) -> skeleton.Skeleton:
        with KeepStoredWeights():
            built = self._build_from(self._offloaded_tensors, context, keywords)
        assert self._wanted is not None
        model = built.model
        trainable = {id(each) for name, each in model.named_parameters() if name in built.trainable}
        rotate_experts(model, rotated_stacks(self._wanted))
        names = (name for name, each in model.named_parameters() if id(each) in trainable)
        return built._replace(trainable=frozenset(names))

    def _offloaded_tensors(self, context: TensorContext) -> dict[str, torch.Tensor]:
        if self._wanted is None:
            self._wanted = self._match()
        return make_tensors(self._wanted, self.family, context)

    def _match(self) -> list[Wanted]:
        return self._match_to(self.model_class, self.config)

    def _match_to(self, model_class: Any, config: Any) -> list[Wanted]:
        with torch.device("meta"):
            model = model_class(config)
            # The file is of a causal LM, whose own head is then left unused.
            if has_task_head(model) and (causal := class_chosen_by(AutoModelForCausalLM, config)):
                model = causal(config)
        return match_tensors(self.metadata, self.family, self._rotations, model)

    def processor(self, tokenizer: Callable[[], Any]) -> Any:
        raise UsageError(f"{self.metadata.name} takes no images. {self.why_no_images}")

    def tokenizer(self) -> Any:
        if is_splitting_unstated(self.metadata):
            if self._base:
                return self.tokenizer_in(self._base)
            say_once(
                f"{self.metadata.name} does not say how its text is split, so its answers may be "
                "worse. Name the model that it was made from with config= (--config)."
            )
        try:
            with failing_as(f"Cannot use the tokenizer in {self.metadata.name}"):
                return tokenizer_of(self.metadata)
        except CheckpointError:
            if self._base is None:
                raise
        return self.tokenizer_in(self._base)

    def generation_config(self) -> Any:
        return self._generation_config_of(self.config)

    def _generation_config_of(self, config: Any) -> Any:
        with failing_as(f"Cannot use the generation settings in {self.metadata.name}"):
            return generation_config_of(self.metadata, config)

    def _read(self) -> None:
        checkpoint = ollama.translate(read_gguf(self.folder, self.filename))
        self.checkpoint = with_block_scales(checkpoint)
        self.metadata = Metadata(self.checkpoint)
        self._rotations = rotations_of(self.metadata)
        self._wanted = None


def _require_text_generator(filename: str, config: Any) -> None:
    """The text part of some vision models has no class of its own that generates text."""
    if not (class_chosen_by(AutoModelForCausalLM, config) or getattr(config, "auto_map", None)):
        raise CheckpointError(
            f"transformers cannot generate text with a {config.model_type} config alone. Open "
            f"{filename} without config= (--config)."
        )
