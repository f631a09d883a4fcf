"""Identifies a model, an adapter and a profile by the contents of the files that shape answers."""

import hashlib
import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from offload.loading.adapter_files import WEIGHTS, AdapterFiles
from offload.loading.base_record import FILENAME
from offload.loading.inspection import Inspection
from offload.loading.source import GgufSource
from offload.storage.checkpoint import locate
from offload.storage.digests import digest_of_files
from offload.storage.files import LocalFile
from offload.storage.folder import Folder
from offload.storage.hub import HubOptions
from offload.storage.ollama_store import OllamaModel

# Only files that a load reads count. A folder may also hold its owner's own files, and offline a
# file of the Hub's that no load has fetched cannot be told from one that is absent.
_OF_MODEL = ("config.json", "generation_config.json")
_OF_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
)
_OF_ADAPTER = ("adapter_config.json", FILENAME)
_VOCABULARIES = ("vocab*", "merges.txt", "*.model", "*.model.v*", "*.spm", "*.tiktoken", "tekken*")
_TEMPLATES = "additional_chat_templates"


def identify_model(inspection: Inspection) -> str:
    """Returns a digest of the weights, the config and any trusted code, which must be local."""
    config, trusts_code = inspection.options.config, inspection.options.trust_remote_code
    parts = [digest_of_files(inspection.checkpoint.local_files)]
    folder = inspection.source.folder
    if not isinstance(inspection.source, GgufSource):  # The files around a GGUF are not its own.
        parts.append(_of_files(folder, [*_OF_MODEL, *_code_in(folder, trusts_code)]))
    elif isinstance(folder, OllamaModel):  # Its other layers are part of the chat template.
        parts.append(json.dumps(folder.parameters, sort_keys=True))
    if config:
        folder = locate(config, HubOptions()).folder
        parts.append(_of_files(folder, ["config.json", *_code_in(folder, trusts_code)]))
    return _joined(parts)


def identify_tokenizer(inspection: Inspection) -> str:
    """Returns a digest of the tokenizer's files, and of its templates, wherever they were."""
    templates = json.dumps(inspection.tokenizer.chat_template, sort_keys=True)
    folders = inspection.source.tokenizer_folders
    return _joined([templates, *(_of_files(each, _tokenizer_files(each)) for each in folders)])


def identify_adapter(adapter: AdapterFiles, trusts_code: bool) -> str:
    if adapter.gguf:
        return _joined([digest_of_files(adapter.gguf.local_files)])
    adapter.download()
    folder = adapter.folder
    weights = folder.find([*WEIGHTS])
    assert weights
    settings = [*_OF_MODEL, *_tokenizer_files(folder), *_code_in(folder, trusts_code)]
    return _of_files(folder, [weights, *_OF_ADAPTER, *settings])


def identify_profile(path: Path) -> str:
    return _joined([digest_of_files([LocalFile(path.expanduser())])])


def _tokenizer_files(folder: Folder) -> list[str]:
    names = [*_OF_TOKENIZER]
    if not folder.fetch("tokenizer.json"):
        listed = (name for name in folder.list_files("") if "/" not in name)
        names += [name for name in listed if any(fnmatchcase(name, e) for e in _VOCABULARIES)]
    names += [name for name in folder.list_files(".jinja") if name.startswith(f"{_TEMPLATES}/")]
    return names


def _code_in(folder: Folder, is_trusted: bool) -> list[str]:
    return [name for name in folder.list_files(".py") if "/" not in name] if is_trusted else []


def _of_files(folder: Folder, names: Sequence[str]) -> str:
    found = {name: path for name in sorted(set(names)) if (path := folder.fetch(name))}
    return _joined([*found, digest_of_files([*map(LocalFile, found.values())])])


def _joined(parts: Sequence[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:16]
