"""The keys of a tuned model's GGUF: those of the base's, with how the model was taught to chat."""

from dataclasses import replace
from typing import Any

import numpy
from gguf import GGUFValueType

from offload.base.errors import UsageError
from offload.chat.template import ChatTemplate
from offload.loading.gguf.metadata import Metadata
from offload.loading.gguf.placing import CONVERT_INSTEAD
from offload.loading.gguf.vocabulary import Vocabulary
from offload.loading.source import GgufSource
from offload.storage.gguf_format import Header, Texts
from offload.training.export.writing import Key

# The writer states the first two itself, and it makes one file.
_NOT_COPIED = ("general.architecture", "general.alignment", "split.")
_TEMPLATE = "tokenizer.chat_template"
_ITEM_TYPES = {"b": "BOOL", "u": "UINT{}", "i": "INT{}", "f": "FLOAT{}"}


def copied_keys(header: Header) -> dict[str, Key | None]:
    """Returns a file's keys, each in its own type. An empty list counts as absent."""
    keys: dict[str, Key | None] = {}
    for name, value in header.metadata.items():
        kind = GGUFValueType(header.value_types[name])
        if name.startswith(_NOT_COPIED) or (kind is GGUFValueType.ARRAY and not len(value)):
            continue
        if isinstance(value, Texts):
            keys[name] = Key(list(value.as_stored()), kind, GGUFValueType.STRING)
        elif isinstance(value, numpy.ndarray):
            item = _ITEM_TYPES[value.dtype.kind].format(8 * value.itemsize)
            keys[name] = Key(value.tolist(), kind, GGUFValueType[item])
        else:
            keys[name] = Key(value, kind)
    return keys


def chat_keys(file: GgufSource, template: ChatTemplate) -> dict[str, Key | None]:
    """Returns what must change in the file for it to have this template and its end tokens."""
    tokenizer, vocabulary = template.tokenizer, Vocabulary(file.metadata)
    _require_same_tokens(file.metadata.name, vocabulary, tokenizer)
    own = {"bos": tokenizer.bos_token_id, "eos": tokenizer.eos_token_id}
    ids = {
        f"tokenizer.ggml.{role}_token_id": index
        for role, index in own.items()
        if index is not None and index != vocabulary.named(role)
    }
    changed = replace(file.checkpoint, metadata=file.checkpoint.metadata | ids)
    ends = Vocabulary(Metadata(changed)).end_ids() if ids else vocabulary.end_ids()
    missing = sorted(template.usual_end_tokens - set(ends))
    free = [role for role in ("eot", "eom") if vocabulary.named(role) is None]
    if len(missing) > len(free):
        raise UsageError(
            f"The model ends a turn with {tokenizer.convert_ids_to_tokens(missing[-1])!r}, and a "
            "GGUF has no key left to say so. llama.cpp would write on past it."
        )
    ids |= {f"tokenizer.ggml.{r}_token_id": i for r, i in zip(free, missing, strict=False)}
    keys = {name: Key(index, GGUFValueType.UINT32) for name, index in ids.items()}
    return {**keys, **_template_keys(file.metadata, tokenizer.chat_template)}


def _template_keys(metadata: Metadata, template: Any) -> dict[str, Key | None]:
    if not template:
        return {}
    named = dict(template) if isinstance(template, dict) else {"default": template}
    keys: dict[str, Key | None] = dict.fromkeys(metadata.keys_under(_TEMPLATE))
    if default := named.pop("default", None):
        keys[_TEMPLATE] = Key(default, GGUFValueType.STRING)
    if named:
        keys[f"{_TEMPLATE}s"] = Key(list(named), GGUFValueType.ARRAY, GGUFValueType.STRING)
    return keys | {f"{_TEMPLATE}.{k}": Key(v, GGUFValueType.STRING) for k, v in named.items()}


def _require_same_tokens(name: str, vocabulary: Vocabulary, tokenizer: Any) -> None:
    """The converter writes a space where a SentencePiece's added token has the sign for one."""
    for token, index in tokenizer.get_vocab().items():
        stored = vocabulary.tokens[index] if index < len(vocabulary.tokens) else token
        if stored != token and stored.replace(" ", "▁") != token.replace(" ", "▁"):
            raise UsageError(
                f"The model's token {index} is {token!r}, and in {name} it is {stored!r}. "
                f"{CONVERT_INSTEAD}"
            )
