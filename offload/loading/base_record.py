"""What an adapter remembers of the model that it was trained on.

An adapter learns to correct the very values that lay under it, the errors of quantization included,
so over other values it is another model.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

from offload.base.errors import CheckpointError, UsageError
from offload.base.folders import replace_text
from offload.config import Options
from offload.engine.runtime import runtime_of
from offload.formats.encodings import QUANT_TYPES
from offload.loading.options import ParsedOptions
from offload.loading.quantization import Quantization
from offload.storage.checkpoint import Checkpoint
from offload.storage.folder import Folder

FILENAME = "offload_base.json"
_VERSION = 1
_RUN_RECORD = "finetune.json"
_STORED = ("model", "revision", "digest", "is_packed", "quantization", "config", "settings")
# These settings of a config serve training or name code. They leave the model's answers alone.
_NOT_REMEMBERED = ("use_cache", "return_dict", "output_*", "*drop*", "*label*", "auto_map")


@dataclass(frozen=True)
class BaseRecord:
    """Identifies a base model and how it was loaded. An adapter's folder stores it."""

    digest: str  # of the weights' values, or the fingerprint that a run's settings hold
    model: str | None = None
    revision: str | None = None
    is_packed: bool = False  # the checkpoint itself is quantized
    quantization: Quantization | None = None  # the one that was applied on load
    config: str | None = None  # the model that config= named
    settings: dict[str, Any] = field(default_factory=dict)  # the overrides of the model's config
    origin: Path | None = None  # the file that this was read from
    is_private: bool = False  # other users cannot read the loaded weights; this is not stored

    @classmethod
    def of(
        cls,
        model: str,
        checkpoint: Checkpoint,
        options: Options,
        is_packed: bool,
        quantization: Quantization | None,
    ) -> "BaseRecord":
        return cls(
            checkpoint.digest_of_values(),
            model,
            checkpoint.folder.source()[1].get("revision"),
            is_packed,
            quantization if quantization and quantization.changes_values else None,
            os.fspath(options.config) if isinstance(options.config, str | os.PathLike) else None,
            _remembered(options.config_overrides),
            is_private=checkpoint.is_private,
        )

    @classmethod
    def read(cls, folder: Folder) -> "BaseRecord | None":
        """Returns the record in an adapter's folder, or None if it was trained elsewhere."""
        if (path := folder.fetch(FILENAME) or folder.fetch(_RUN_RECORD)) is None:
            return None
        try:
            stored = json.loads(path.read_bytes())
            if path.name == _RUN_RECORD:
                return cls._from_run_record(stored, path)
            if stored["version"] != _VERSION:
                raise CheckpointError(
                    f"{path} has version {stored['version']} of the format. Upgrade offload."
                )
            values = {name: stored[name] for name in _STORED}
            applied = values["quantization"]
            values["quantization"] = _quantization_from(applied) if applied else None
            values["settings"] = _remembered(values["settings"])
            return cls(**values, origin=path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(
                f"Cannot tell from {path} which model the adapter was trained on: {error!r}."
            ) from error

    @classmethod
    def _from_run_record(cls, stored: Any, path: Path) -> "BaseRecord | None":
        """An adapter from before there was a base record has only the settings of its run."""
        if not (isinstance(stored, dict) and "finished_steps" in stored):
            return None  # another program's file of that name
        settings = stored["settings"]
        is_qlora = settings["--method"] == "qlora"
        quantization = Quantization(QUANT_TYPES["NF4"]) if is_qlora else None
        return cls(settings["model"], quantization=quantization, origin=path)

    def write(self, folder: Path) -> None:
        stored = {"version": _VERSION, **{name: getattr(self, name) for name in _STORED}}
        if applied := self.quantization:
            stored["quantization"] = {
                "method": applied.name,
                "skipped": applied.skipped,
                "rare_experts": applied.rare_experts,
            }
        replace_text(folder / FILENAME, json.dumps(stored, indent=2) + "\n")

    def with_its_settings(self, options: Options) -> Options:
        if self.config and options.config is None:
            raise self._conflict(f"with config= (--config) {self.config}. Name that here too")
        given = _remembered(options.config_overrides)
        for name, value in self.settings.items():
            if given.get(name, value) != value:
                raise self._conflict(f"with {name}={value!r}, not {given[name]!r}. Leave that out")
        return replace(options, config_overrides=self.settings | options.config_overrides)

    def require_same_weights(self, checkpoint: Checkpoint, is_packed: bool) -> None:
        """A quantized checkpoint cannot be compared with the exact weights that an adapter was
        trained on, since a fine-tuned model may lie nearer to them than their own quantized copy.
        It is accepted as the user's own choice of a lossy copy, like `quantize`."""
        if is_packed and not (self.is_packed or self.quantization):
            return
        is_of_run = self.origin and self.origin.name == _RUN_RECORD
        digest = checkpoint.fingerprint() if is_of_run else checkpoint.digest_of_values()
        if digest == self.digest:
            return
        name = self.model or "another model"
        revision = f" at revision {self.revision}" if self.revision else ""
        raise self._conflict(
            f"on {name}{revision}, and {checkpoint.folder.name} has other weights. Use that model"
        )

    def quantization_for(self, options: ParsedOptions, is_packed: bool) -> Quantization | None:
        """Returns the quantization to load the base with, or refuses options that clash."""
        wanted, asked = self.quantization, options.quantization
        # A run's settings say qlora also where it took a quantized checkpoint as it was.
        if wanted is None or (is_packed and self.model is None):
            return asked
        trained = f"over {_described(wanted)} weights"
        if asked and asked != wanted:
            raise self._conflict(f"{trained}, not {_described(asked)}. Leave out quantize")
        if options.profile or options.mirrors:
            other = "profile" if options.profile else "mirror"
            raise self._conflict(f"{trained}, which do not go with {other}. Leave that out")
        return wanted

    def _conflict(self, what: str) -> UsageError:
        assert self.origin
        return UsageError(
            f"The adapter in {self.origin.parent} was trained {what}. To use it on another base "
            f"all the same, copy it without {FILENAME} and {_RUN_RECORD}."
        )


def _remembered(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings as JSON gives them back, less any that it cannot hold."""
    kept = {}
    for name, value in settings.items():
        if not any(fnmatchcase(name, pattern) for pattern in _NOT_REMEMBERED):
            with suppress(TypeError, ValueError):
                kept[name] = json.loads(json.dumps(value))
    return kept


def _described(quantization: Quantization) -> str:
    skipped = ", ".join(quantization.skipped)
    return f"{quantization.name} (but for {skipped})" if skipped else quantization.name


def _quantization_from(stored: dict[str, Any]) -> Quantization:
    usual, *rare = (QUANT_TYPES[name.upper()] for name in stored["method"].split("+"))
    skipped = tuple(stored["skipped"])
    return Quantization(usual, next(iter(rare), None), skipped, stored["rare_experts"])


def base_of(model: Any) -> BaseRecord | None:
    """Returns the record of the checkpoint that a model was loaded from. `wrap` leaves none."""
    return cast(BaseRecord | None, runtime_of(model).origin)
