"""The files of an adapter: its weights, and the tokenizer and settings that came with them."""

import copy
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from offload.base.errors import CheckpointError, UsageError
from offload.base.privacy import is_any_private
from offload.config import Options
from offload.loading.architecture import read_generation_config
from offload.loading.base_record import BaseRecord
from offload.loading.failures import MALFORMED, failing_as
from offload.loading.gguf.adapter import require_lora
from offload.loading.options import hub_options
from offload.loading.source import Source
from offload.storage.checkpoint import Checkpoint, Located, locate
from offload.storage.folder import Folder
from offload.storage.gguf_files import read_gguf
from offload.storage.hub import HubOptions

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_VOCABULARIES = ("vocab*", "*.model", "tokenizer.model.*", "*.spm", "*.tiktoken", "tekken.json")


class AdapterFiles:
    """Finds an adapter's files, and fetches each only when it is needed. It is PEFT's folder, or
    else one GGUF file, which has nothing but its factors."""

    def __init__(self, name: str, hub: HubOptions) -> None:
        self.name, located = name, locate(name, hub)
        self.folder, self.gguf = located.folder, None
        if located.gguf:
            self.folder, self.gguf = _NoFiles(name, self.folder.path), _open_gguf(located)
        else:
            if not any(os.path.exists(self.folder.path / each) for each in WEIGHTS):
                self.folder.reconnect()
            if self.folder.fetch("adapter_config.json") is None:
                raise CheckpointError(f"{name} is no adapter: it has no adapter_config.json.")
        self.base = BaseRecord.read(self.folder)
        self.own_tokenizer: Any = None  # once it is loaded, if the adapter changes the base's
        self._source: Source | None = None  # the base that it was loaded with

    @classmethod
    def named_in(cls, options: Options) -> "AdapterFiles | None":
        """Returns the adapter that the whole model runs with, if there is one."""
        if not options.adapter or isinstance(options.adapter, Mapping):
            return None
        return cls(os.fspath(options.adapter), hub_options(options, is_for_another=True))

    @classmethod
    def by_name_in(cls, options: Options) -> "dict[str, AdapterFiles]":
        """Returns the adapters among which each request chooses."""
        named = options.adapter if isinstance(options.adapter, Mapping) else {}
        hub = hub_options(options, is_for_another=True)
        return {name: cls(os.fspath(path), hub) for name, path in named.items()}

    @property
    def base_name(self) -> str | None:
        """The model that it was trained on, by the name that this had there."""
        if self.base and self.base.model:
            return self.base.model
        with failing_as(f"Cannot read the config of {self.name}", *MALFORMED):
            config = json.loads((self.folder.path / "adapter_config.json").read_bytes())
            return str(config.get("base_model_name_or_path") or "") or None

    @property
    def is_private(self) -> bool:
        """Whether other users are kept from reading its weights."""
        if self.gguf:
            return self.gguf.is_private
        return is_any_private(self.folder.path / each for each in WEIGHTS)

    @cached_property
    def has_vocabulary(self) -> bool:
        if self.folder.fetch("tokenizer.json"):
            return True
        names = self.folder.list_files("") if self.folder.fetch(_SETTINGS) else ()
        return any(fnmatchcase(name, each) for name in names for each in _VOCABULARIES)

    @property
    def changes_tokenizer(self) -> bool:
        return self.has_vocabulary or any(map(self.folder.fetch, (_SETTINGS, _TEMPLATE)))

    def download(self) -> Path:
        """Returns the local folder that holds the config and the weights."""
        if self.gguf:
            raise UsageError(
                f"{self.name} is a GGUF, which can be run, or merged into a GGUF. This takes an "
                "adapter's folder, as PEFT saves it."
            )
        if not any(map(self.folder.fetch, WEIGHTS)):
            raise self.folder.missing(WEIGHTS[0])
        self.folder.mark_loaded()
        return self.folder.path

    def tokenizer(self, base: Source) -> Any:
        """Returns a tokenizer with the adapter's vocabulary, chat template and end token. Each that
        it lacks is the base's."""
        if not self.changes_tokenizer:
            return base.tokenizer()
        if self.has_vocabulary:
            tokenizer = base.tokenizer_in(self.folder)
            if not tokenizer.chat_template:
                with suppress(CheckpointError):  # the base may have no tokenizer at all
                    tokenizer.chat_template = base.tokenizer().chat_template
        else:
            tokenizer = base.tokenizer()
            with failing_as(f"Cannot read the tokenizer's settings in {self.name}", *MALFORMED):
                self._apply_settings(tokenizer)
        self.own_tokenizer, self._source = tokenizer, base
        return tokenizer

    def tokens_added_from(self, first_id: int) -> list[str]:
        """Returns the tokens from this id on that the base's tokenizer lacks. That tokenizer may
        itself be larger than its model."""
        if self._source is None or not self.has_vocabulary:
            return []
        added = {token for token, at in self.own_tokenizer.get_vocab().items() if at >= first_id}
        if added:
            with suppress(CheckpointError):  # the base may have no tokenizer at all
                added -= self._source.tokenizer().get_vocab().keys()
        return sorted(added)

    def generation_config(self, of_base: Any, tokenizer: Callable[[], Any]) -> Any:
        """Returns the adapter's generation config, or else the base's. Unless the adapter's names
        the end tokens, they are the base's and that of the adapter's tokenizer."""
        end_tokens = [tokenizer().eos_token_id] if self.changes_tokenizer else []
        config = of_base = of_base or GenerationConfig()
        if self.folder.fetch("generation_config.json"):
            config = read_generation_config(self.folder)
            if config.eos_token_id is not None:
                return config
            config.eos_token_id = of_base.eos_token_id
        return with_end_tokens(config, end_tokens)

    def _apply_settings(self, tokenizer: Any) -> None:
        """Gives the base's tokenizer what an adapter without a vocabulary says of its own."""
        settings = json.loads(path.read_bytes()) if (path := self.folder.fetch(_SETTINGS)) else {}
        template = settings.get("chat_template")
        if path := self.folder.fetch(_TEMPLATE):
            template = path.read_text(encoding="utf-8")
        elif isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}
        if template and template != tokenizer.chat_template:
            tokenizer.chat_template = template
            tokenizer.response_template = settings.get("response_template")
        end = settings.get("eos_token")
        end = end["content"] if isinstance(end, dict) else end
        added = [each["content"] for each in settings.get("added_tokens_decoder", {}).values()]
        vocabulary = tokenizer.get_vocab()
        if unknown := [each for each in (end, *added) if each and each not in vocabulary]:
            raise CheckpointError(
                f"The {_SETTINGS} of {self.name} has the token {unknown[0]!r}, which the base's "
                "vocabulary lacks. Save the adapter's whole tokenizer beside it."
            )
        if end:
            tokenizer.eos_token = end


class _NoFiles(Folder):
    """The files around a GGUF are not its own."""

    def find(self, candidates: list[str]) -> None:
        return None

    def fetch(self, filename: str) -> None:
        return None


def _open_gguf(located: Located) -> Checkpoint:
    assert located.gguf
    require_lora(adapter := read_gguf(located.folder, located.gguf))
    if adapter.is_local:
        return adapter
    located.folder.download(adapter.files)
    return read_gguf(located.folder, located.gguf)


def with_end_tokens(generation_config: Any, token_ids: Iterable[int | None]) -> Any:
    """Returns a copy of the generation config that stops at these tokens too."""
    config = copy.deepcopy(generation_config)
    own = config.eos_token_id
    known = list(own) if isinstance(own, list | tuple) else [] if own is None else [own]
    if added := sorted({each for each in token_ids if each is not None} - set(known)):
        config.eos_token_id = known + added
    return config
