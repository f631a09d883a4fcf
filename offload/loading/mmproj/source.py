"""Joins a text model's GGUF and an mmproj file into transformers' model with both parts."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import torch
import transformers

from offload.base.errors import CheckpointError, UsageError
from offload.base.notices import say_once
from offload.config import AUTO_MMPROJ, NO_MMPROJ
from offload.integrations.quiet import quiet_transformers
from offload.loading import architecture
from offload.loading.failures import failing_as
from offload.loading.gguf.matching import Wanted
from offload.loading.mmproj import gemma4, qwen, siglip
from offload.loading.mmproj.files import Mmproj, find_mmproj, locate_mmproj
from offload.loading.mmproj.projector import Projector, file_name_of, normalizing, recast
from offload.loading.processor import require_vision
from offload.loading.source import GgufSource, Source
from offload.tensor.context import TensorContext
from offload.tensor.offloaded import OffloadedTensor

PROJECTORS = siglip.PROJECTORS | gemma4.PROJECTORS | qwen.PROJECTORS


def with_projector(source: Source) -> Source:
    """Returns the source that the option `mmproj` asks for. A file that nobody has named never
    stops the text model from loading: what is wrong with it is said, and told to whoever sends an
    image."""
    options, named = source.options, os.fspath(source.options.mmproj or NO_MMPROJ)
    if named not in (AUTO_MMPROJ, NO_MMPROJ):
        if not isinstance(source, GgufSource):
            raise UsageError(f"{source.name} is not a GGUF, so it takes no mmproj.")
        return ProjectedSource(source, Mmproj(*locate_mmproj(named, source.folder)))
    if named == NO_MMPROJ or not isinstance(source, GgufSource):
        return source
    # An adapter and a profile go by the text model's names, and a mirror need not have the file.
    if options.adapter or options.profile or options.model_class or options.mirror:
        source.why_no_images = "With an adapter, a profile or a mirror, no mmproj is looked for."
        return source
    try:
        filename = find_mmproj(source.folder, source.filename)
        return ProjectedSource(source, Mmproj(source.folder, filename)) if filename else source
    except CheckpointError as error:
        source.why_no_images = str(error)
        say_once(f"The model takes no images. {error}")
        return source


class ProjectedSource(GgufSource):
    """A GGUF model with a vision tower. Its checkpoint has the files and the tensors of both."""

    def __init__(self, text: GgufSource, file: Mmproj) -> None:
        vars(self).update(vars(text))
        self._text_class, self._text_config, self._file = text.model_class, text.config, file
        self._projector = _projector_of(file, text.metadata.architecture)
        with failing_as(f"{file.name} does not describe a usable model"), quiet_transformers():
            self.config = self._joined_config()
            self.model_class, _ = architecture.resolve_class(
                self.folder, self.config, transformers.AutoModelForImageTextToText, False
            )
            self.config.architectures = [self.model_class.__name__]
            with torch.device("meta"):
                model = self.model_class(self.config)
            decoder = model.get_decoder()
            self._decoder_path = next(path for path, e in model.named_modules() if e is decoder)
            self._tower_names = self._match_tower(model)
        self._join_checkpoints()

    def download(self) -> None:
        file = self._file
        file.folder.download(file.checkpoint.files)
        self._file = Mmproj(file.folder, file.filename)
        own = [each for each in self.checkpoint.files if each not in file.checkpoint.files]
        self.folder.download(own)
        self._read()
        self._join_checkpoints()

    def tokenizer(self) -> Any:
        """The tokens for images are never cut up, whatever type the file gives them."""
        tokenizer = super().tokenizer()
        ids = [getattr(self.config, name) for name in self._projector.tokens]
        tokenizer.add_tokens(tokenizer.convert_ids_to_tokens(ids), special_tokens=True)
        return tokenizer

    def generation_config(self) -> Any:
        return self._generation_config_of(self._text_config)

    def processor(self, tokenizer: Callable[[], Any]) -> Any:
        require_vision(self.name, self.model_class, self.config)
        with failing_as(f"Cannot make a processor from {self._file.name}"), quiet_transformers():
            return self._projector.processor(self._file, self.config, tokenizer())

    def _join_checkpoints(self) -> None:
        own, other = self.checkpoint, self._file.checkpoint
        files, tensors = [*own.files, *other.files], own.tensors | other.tensors
        self.checkpoint = replace(own, files=files, tensors=tensors)

    def _joined_config(self) -> Any:
        file, projector, text = self._file, self._projector, self._text_config
        if (width := file["vision.projection_dim"]) != text.hidden_size:
            raise CheckpointError(
                f"{file.name} is for a model of width {width}, and {self.metadata.name} has "
                f"{text.hidden_size}. They do not belong together."
            )
        kind = transformers.CONFIG_MAPPING[projector.model_types[self.metadata.architecture]]
        settings = projector.settings(file) | dict(self._token_ids())
        normalizing(file)
        file.refuse_unread_keys()
        text_class = kind.sub_configs["text_config"]
        text_class = type(text) if text_class is transformers.AutoConfig else text_class
        own = recast(text, text_class, projector.text_settings(self.metadata, file, text))
        return kind(text_config=own, tie_word_embeddings=text.tie_word_embeddings, **settings)

    def _token_ids(self) -> Iterator[tuple[str, int]]:
        tokens = self.metadata["tokenizer.ggml.tokens"][: self._text_config.vocab_size]
        for name, texts in self._projector.tokens.items():
            if (text := next((each for each in texts if each in tokens), None)) is None:
                raise CheckpointError(
                    f"{self.metadata.name} lacks the token {texts[0]}, which {self._file.name} "
                    "needs. They do not belong together."
                )
            yield name, tokens.index(text)

    def _match_tower(self, model: Any) -> dict[str, list[str]]:
        """Returns the file's tensors for each of the tower's. One left over is an error."""
        file, matched = self._file, {}
        for name, own in model.state_dict().items():
            if not name.startswith((f"{self._decoder_path}.", "lm_head.")):
                theirs = file_name_of(name, self._projector, file) or name
                shape, is_changed = file.shape_of(theirs), self._projector.change_of(theirs)
                if shape != own.shape and not is_changed:
                    raise CheckpointError(
                        f"{file.name} stores {theirs} with the shape {list(shape)}, and its keys "
                        f"call for {list(own.shape)}."
                    )
                further = (f"{theirs}.{number}" for number in count(1))
                parts = takewhile(file.tensors.__contains__, further) if is_changed else ()
                matched[name] = [theirs, *parts]
        for name in sorted(file.tensors.keys() - {e for each in matched.values() for e in each}):
            if not re.fullmatch(self._projector.unused, name):
                raise CheckpointError(
                    f"{file.name} has the tensor {name!r}, for which {type(model).__name__} has no "
                    "place. Without it the answers would be wrong."
                )
        return matched

    def _match(self) -> list[Wanted]:
        def moved(each: Wanted) -> Wanted:
            name = re.sub(r"^model(?=\.)", self._decoder_path, each.target.name)
            return each._replace(target=each.target._replace(name=name))

        return [*map(moved, self._match_to(self._text_class, self._text_config))]

    def _offloaded_tensors(self, context: TensorContext) -> dict[str, torch.Tensor]:
        tensors = super()._offloaded_tensors(context)
        for name, theirs in self._tower_names.items():
            parts = [OffloadedTensor.of(context, self._file.tensors[each]) for each in theirs]
            undo = self._projector.change_of(theirs[0])
            tensors[name] = undo(*parts) if undo else parts[0]
        return tensors


def _projector_of(file: Mmproj, text_architecture: str) -> Projector:
    if (projector := PROJECTORS.get(file.kind)) is None:
        raise CheckpointError(
            f"{file.name} has the projector {file.kind!r}, and offload knows only "
            f"{', '.join(sorted(PROJECTORS))}. The model's safetensors need none."
        )
    if text_architecture not in projector.model_types:
        raise CheckpointError(
            f"{file.name} has the projector {file.kind!r}, which does not go with the "
            f"architecture {text_architecture!r}."
        )
    return projector
