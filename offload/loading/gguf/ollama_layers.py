"""Turns the layers of an Ollama manifest into the GGUF keys that have the same effect."""

import json
import re
from collections.abc import Iterator
from typing import Any

from offload.base.errors import CheckpointError
from offload.storage.gguf_format import Texts
from offload.storage.ollama_store import OllamaModel

_SAMPLING, _TEMPLATE = "general.sampling.", "tokenizer.chat_template"
_END_IDS = "tokenizer.ggml.eos_token_ids"
_CONTROL, _USER_DEFINED = 3, 4  # types of tokens

# Ollama samples with these unless a model's parameters replace them.
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_KEY_NAMES = {
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    "presence_penalty": "penalty_present",
    "frequency_penalty": "penalty_freq",
}
_NEUTRAL_VALUES = {"seed": -1, "typical_p": 1}
_IDLE_PARAMETERS = (
    # These say how Ollama uses its machine. offload's own options do that here.
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"),
    "draft_num_predict",
    # Old manifests have these, and Ollama no longer follows them.
    *("num_gqa", "numa", "low_vram", "f16_kv", "use_mlock", "penalize_newline", "tfs_z"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
)

_ACTION = re.compile(r"\{\{-?\s*(.*?)\s*-?\}\}", re.DOTALL)
_OPTIONAL = re.compile(r'\.(Tools|ToolCalls|Suffix|Think|IsThinkSet)|"tool"')
_ROLES = {"system", "user", "assistant"}


def with_layers(keys: dict[str, Any], model: OllamaModel) -> dict[str, Any]:
    """Returns the file's keys, with the manifest's sampling, stops and opening messages.

    A parameter that offload does not know becomes a sampling key, which is then refused by name.
    """
    keys = {key: value for key, value in keys.items() if not key.startswith(_SAMPLING)}
    parameters = _DEFAULTS | {k: v for k, v in model.parameters.items() if v is not None}
    stops, most = parameters.pop("stop", []), parameters.pop("num_predict", -1)
    if not (isinstance(stops, list) and all(isinstance(each, str) for each in stops)):
        raise CheckpointError(f"The parameter stop of {model.name} is not a list of texts.")
    if type(most) is not int:
        raise CheckpointError(f"The parameter num_predict of {model.name} is not a whole number.")
    for name, value in parameters.items():
        if name not in _IDLE_PARAMETERS and value != _NEUTRAL_VALUES.get(name):
            keys[_SAMPLING + _KEY_NAMES.get(name, name)] = value
    if most > 0:
        keys[f"{_SAMPLING}num_predict"] = most
    added = _added_tokens(keys)
    if ends := [added[each] for each in stops if each in added]:
        keys[_END_IDS] = [*map(int, keys.get(_END_IDS, [])), *ends]
    if texts := [each for each in stops if each and each not in added]:
        keys[f"{_SAMPLING}stop"] = texts
    own = {key: str(keys.pop(key)) for key in list(keys) if re.match(rf"{_TEMPLATE}($|\.)", key)}
    return keys | _templates(model, own, _start_and_end(keys, added))


def _added_tokens(keys: dict[str, Any]) -> dict[str, int]:
    """Returns the ids of the tokens that are markup, and never part of a longer token."""
    tokens, kinds = keys.get("tokenizer.ggml.tokens"), keys.get("tokenizer.ggml.token_type", ())
    pairs = enumerate(zip(tokens.read() if isinstance(tokens, Texts) else (), kinds, strict=False))
    return {token: index for index, (token, kind) in pairs if kind in (_CONTROL, _USER_DEFINED)}


def _start_and_end(keys: dict[str, Any], added: dict[str, int]) -> str:
    """Returns the texts of the tokens that a Jinja template writes as bos_token and eos_token."""
    ids = {str(keys.get(f"tokenizer.ggml.{role}_token_id")) for role in ("bos", "eos")}
    return " ".join(token for token, index in added.items() if str(index) in ids)


def _templates(model: OllamaModel, own: dict[str, str], named_tokens: str) -> dict[str, str]:
    """Returns the file's Jinja templates, if they can stand in for the manifest's Go template.

    Otherwise the template only raises an error, so that plain text and another template still work.
    """
    theirs = None if model.renderer else model.template
    opening = model.system or model.messages
    is_plain = theirs is not None and re.fullmatch(r"\{\{-? *\.Prompt *-?\}\}", theirs.strip())
    if is_plain or not (own or theirs or model.renderer or opening):
        return {}
    if _TEMPLATE not in own:
        return _refusal(model, "its GGUF has no Jinja template")
    known = _ROLES | set(_words(f"{own[_TEMPLATE]} {named_tokens}"))
    written = (word for text in _usual_texts(theirs or "") for word in _words(text))
    if foreign := next((word for word in written if word not in known), None):
        return _refusal(model, f"it writes {foreign[:40]!r}, unlike the Jinja template in its GGUF")
    return {key: _opening_of(model) + source for key, source in own.items()}


def _words(text: str) -> list[str]:
    """Returns the words of a template in lower case, where an escape such as \\n parts them."""
    return re.findall(r"[^\W_]+", re.sub(r"\\[nrt]", " ", text).lower())


def _usual_texts(template: str) -> Iterator[str]:
    """Yields the literal text of a Go template, except that for tools, reasoning and infilling."""
    is_optional: list[bool] = []  # for each block that is open
    for index, piece in enumerate(_ACTION.split(template)):
        verb = next(iter(re.findall(r"^\w+", piece)), "")
        if index % 2 == 0:
            if not any(is_optional):
                yield piece
        elif verb in ("if", "range", "with", "define", "block"):
            is_optional.append(bool(_OPTIONAL.search(piece)))
        elif verb == "else" and is_optional:
            is_optional[-1] = bool(_OPTIONAL.search(piece))
        elif verb == "end" and is_optional:
            is_optional.pop()


def _opening_of(model: OllamaModel) -> str:
    """Returns Jinja that starts each chat as Ollama does: with the system message unless the chat
    has its own, and then with the stored messages."""
    if not (model.system or model.messages):
        return ""
    system = [{"role": "system", "content": model.system}] if model.system else []
    return (
        f"{{% set messages = ([] if messages and messages[0]['role'] == 'system' else "
        f"{_literal(system)}) + {_literal(model.messages)} + messages %}}\n"
    )


def _refusal(model: OllamaModel, problem: str) -> dict[str, str]:
    kind = f"renderer {model.renderer[:40]!r}" if model.renderer else "template"
    message = (
        f"offload does not run the Ollama {kind} of {model.name}, and {problem}. Name a Jinja file "
        "or the original model with --chat-template, or pass --raw"
    )
    if model.system or model.messages:
        message += ". Both leave out its SYSTEM and MESSAGE lines"
    return {_TEMPLATE: f"{{{{ raise_exception({_literal(message)}) }}}}"}


def _literal(value: object) -> str:
    """Jinja reads JSON's lists, objects and strings, but not its pairs of surrogates."""
    return json.dumps(value, ensure_ascii=False)
