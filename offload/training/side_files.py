"""Copies the files that `save_pretrained` does not write: those of a model's processor, its
vocabulary in other formats, its licence, and the code that its configs name."""

import json
import shutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

from offload.storage.folder import Folder

# Only known kinds of file are taken, because a model's folder may also hold its owner's own files.
_OF_TOKENIZER = (
    *("vocab*.json", "vocab*.txt", "merges.txt", "added_tokens.json", "normalizer.json"),
    *("*.model", "tokenizer.model.*", "*.spm", "*.tiktoken", "tekken.json"),
)
_OF_MODEL = ("*_config.json", "chat_template.json", "licen[cs]e*", "notice*", "use_policy*")
# These describe weights or a tokenizer that the result no longer has.
_OUTDATED = ("*quant*", "adapter_config.json", "tokenizer_config.json", "generation_config.json")


def copy_side_files(model: Folder, tokenizer: Folder, target: Path) -> None:
    """`tokenizer` is the folder that the tokenizer came from. No file in `target` is replaced."""
    _copy(tokenizer, _OF_TOKENIZER, target)
    for folder in dict.fromkeys((tokenizer, model)):
        _copy(folder, _OF_MODEL, target)
    trained = target / "chat_template.jinja"
    if trained.exists() and trained.read_text(encoding="utf-8") not in _templates_in(model):
        _drop_processor_templates(target)
    for folder in dict.fromkeys((model, tokenizer)):
        copy_code(folder, target)


def copy_code(folder: Folder, target: Path) -> None:
    """Copies the modules that the configs in `target` name or import, and runs none of them."""
    named = set(_named_modules(target))
    if not named:
        return
    fetched = {name: folder.fetch(name) for name in folder.list_files(".py")}
    for name in named:
        if path := fetched.get(name):
            for source in map(Path, (path, *get_relative_import_files(path))):
                copy = target / source.relative_to(path.parent)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(source, copy)


def _copy(folder: Folder, patterns: tuple[str, ...], target: Path) -> None:
    for name in folder.list_files(""):
        is_wanted = _matches(name, patterns) and not _matches(name, _OUTDATED) and "/" not in name
        if is_wanted and not (target / name).exists() and (path := folder.fetch(name)):
            shutil.copyfile(path, target / name)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _templates_in(folder: Folder) -> Iterator[str]:
    if path := folder.fetch("chat_template.jinja"):
        yield path.read_text(encoding="utf-8")
    for name in ("tokenizer_config.json", "processor_config.json", "chat_template.json"):
        path = folder.fetch(name)
        found = json.loads(path.read_bytes()).get("chat_template") if path else None
        if isinstance(found, list):
            yield from (each["template"] for each in found)
        elif isinstance(found, str):
            yield found


def _drop_processor_templates(folder: Path) -> None:
    """A processor would prefer the base model's template to the new one in chat_template.jinja."""
    (folder / "chat_template.json").unlink(missing_ok=True)
    if (path := folder / "processor_config.json").exists():
        settings = json.loads(path.read_bytes())
        if settings.pop("chat_template", None):
            path.write_text(json.dumps(settings, indent=2) + "\n")


def _named_modules(folder: Path) -> Iterator[str]:
    for pattern in ("config.json", "tokenizer_config.json", "*processor_config.json"):
        for path in folder.glob(pattern):
            named = json.loads(path.read_bytes()).get("auto_map") or {}
            # A tokenizer's entry is a pair: its slow class and its fast one.
            for entry in named.values() if isinstance(named, dict) else [named]:
                for reference in entry if isinstance(entry, list) else [entry]:
                    if reference:
                        yield reference.rpartition(".")[0] + ".py"
