"""The adapters that `--adapter NAME=PATH` offers beside the base."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from offload.base.errors import UsageError

if TYPE_CHECKING:
    from offload.chat.template import ChatTemplate
    from offload.cli.chat_flags import ChatFlags
    from offload.loading.adapter_files import AdapterFiles
    from offload.loading.inspection import Inspection
    from offload.training.lora_reading import StoredLora


def parse_adapters(given: Sequence[str] | None) -> str | dict[str, str] | None:
    """Returns the path of one adapter that has no name, or else the paths by their names."""
    named: dict[str, str] = {}
    for text in given or ():
        name, equals, path = text.partition("=")
        if not equals or os.path.exists(os.path.expanduser(text)):
            if given and len(given) > 1:
                raise UsageError(f"Several adapters need a name each, as --adapter NAME={text}.")
            return text
        if not (name and path and name.isprintable()):
            raise UsageError(f"--adapter takes PATH or NAME=PATH, not {text!r}.")
        if name in named:
            raise UsageError(f"Two adapters have the name {name}.")
        named[name] = path
    return named or None


@dataclass(frozen=True)
class NamedAdapter:
    """An adapter that has been checked, with what it brings for its own requests."""

    stored: "StoredLora"
    digest: str  # of its files
    template: "ChatTemplate"
    generation_config: Any

    def view_of(self, model: Any) -> Any:
        """Returns the model as it is for this adapter's settings: with its generation config."""
        from offload.training.adapters import with_usual_end_tokens

        view = object.__new__(type(model))
        own = with_usual_end_tokens(self.generation_config, model, self.stored.files)
        vars(view).update(vars(model), generation_config=own)
        return view


def open_named_adapters(inspection: "Inspection", chat: "ChatFlags") -> dict[str, NamedAdapter]:
    """Reads all but their weights. It must precede the base's `chat.template`, which changes the
    tokenizer, and the plan, which counts the memory of their tokenizers."""
    from offload.loading.adapter_files import AdapterFiles
    from offload.loading.identity import identify_adapter
    from offload.training.lora_reading import find_lora

    found = {}
    for name, files in AdapterFiles.by_name_in(inspection.options).items():
        if name in (inspection.name, inspection.model):
            raise UsageError(f"{name} is the name of the base. Give the adapter another.")
        _require_same_base(files, inspection)
        stored, own = find_lora(inspection, files), replace(inspection, adapter=files)
        if not files.changes_tokenizer:  # The copy shares the vocabulary.
            vars(own)["tokenizer"] = copy.copy(inspection.tokenizer)
        digest = identify_adapter(files, inspection.options.trust_remote_code)
        found[name] = NamedAdapter(stored, digest, chat.template(own), own.generation_config)
    return found


def _require_same_base(files: "AdapterFiles", inspection: "Inspection") -> None:
    """An adapter without a name has the base loaded as it was in training. One with a name may not
    change the base, since others use that too."""
    if not (record := files.base):
        return
    parsed, is_packed = inspection.parsed, bool(inspection.quant_types)
    record.require_same_weights(inspection.checkpoint, is_packed)
    overrides = inspection.options.config_overrides
    needed = record.with_its_settings(inspection.options).config_overrides
    if missing := sorted(needed.keys() - overrides.keys()):
        raise UsageError(
            f"The adapter {files.name} was trained with {missing[0]}={needed[missing[0]]!r}, which "
            "would change the base for others. Give it alone, as --adapter PATH."
        )
    if (wanted := record.quantization_for(parsed, is_packed)) and not parsed.quantization:
        raise UsageError(
            f"The adapter {files.name} was trained over {wanted.name} weights. Add --quantize "
            f"{wanted.name.lower()}, which then holds for the base and every adapter."
        )
