"""A model that Ollama has stored. The store is only read, and Ollama is never contacted.

manifests/HOST/NAMESPACE/MODEL/TAG is a JSON file that lists the model's layers by their digests,
and blobs/sha256-DIGEST has each layer's content.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from offload.base.errors import CheckpointError, explaining_os_errors, one_line
from offload.base.sizes import MB, format_size
from offload.storage.files import File, LocalFile
from offload.storage.folder import Folder

PREFIX = "ollama:"
MODEL_FILE = "model.gguf"
SYSTEM_STORE = Path("/usr/share/ollama/.ollama/models")  # of the service that Linux installs

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_NAME = re.compile(
    r"(?:(?:(?:\w+://)?(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII
)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."
_READ_LAYERS = ("model", "projector", "template", "prompt", "system", "params", "messages")
_IDLE_LAYERS = ("license", "draft", "embed")  # A draft changes only the speed.
_REFUSED_LAYERS = {
    "adapter": "an adapter layer, and offload reads only PEFT's adapters. Open its base model "
    "with adapter= (--adapter)",
    "tensor": "its weights in tensor layers, and offload reads only Ollama's GGUF models",
}
_MOST_SMALL_BYTES = 4 * MB
_MOST_LISTED = 30


class OllamaModel(Folder):
    """Shows the weights as model.gguf and a projector as mmproj.gguf, and has the other layers."""

    def __init__(self, name: str) -> None:
        store, manifest = _find_manifest(name)
        super().__init__(name, store / "blobs")
        with self._parsing("manifest"):
            listed = json.loads(_read_small(manifest))
            layers: dict[str, list[Path]] = {}
            for layer in listed.get("layers") or []:
                kind = layer["mediaType"].removeprefix(_LAYER)
                layers.setdefault(kind, []).append(self._blob(layer["digest"]))
            if digest := (listed.get("config") or {}).get("digest"):
                config = self._json("config", [self._blob(digest)], dict)
            else:
                config = {}
        self._refuse_unknown(layers, config)
        self._files = {MODEL_FILE: layers["model"][0]}
        for index, blob in enumerate(layers.get("projector", [])):
            self._files[f"mmproj-{index + 1}.gguf" if index else "mmproj.gguf"] = blob
        # Ollama's own code formats the chats of a model that names a renderer.
        self.renderer = str(config.get("renderer") or "")
        self.template = self._text("template", layers.get("template") or layers.get("prompt", []))
        self.system = self._text("system", layers.get("system", []))
        self.parameters: dict[str, Any] = self._json("params", layers.get("params", []), dict)
        with self._parsing("messages"):
            self.messages = [
                {"role": str(each["role"]), "content": str(each["content"])}
                for each in self._json("messages", layers.get("messages", []), list)
            ]

    def list_files(self, suffix: str) -> dict[str, int]:
        files = ((name, blob) for name, blob in self._files.items() if name.endswith(suffix))
        return {name: blob.stat().st_size for name, blob in files if os.path.isfile(blob)}

    def open(self, filename: str) -> File:
        if filename not in self._files:
            raise self.missing(filename)
        self._require(blob := self._files[filename])
        return LocalFile(blob, self.name if filename == MODEL_FILE else f"{self.name}'s projector")

    def missing(self, filename: str) -> CheckpointError:
        return CheckpointError(f"{self.name} is stored by Ollama, and has no {filename}.")

    def _refuse_unknown(self, layers: dict[str, list[Path]], config: dict[str, Any]) -> None:
        if config.get("remote_host"):
            raise CheckpointError(f"{self.name} runs in Ollama's cloud, and has no weights here.")
        for kind in layers:
            if kind not in (*_READ_LAYERS, *_IDLE_LAYERS):
                unknown = f"a layer of the type {kind[:80]!r}, which may change the answers"
                raise CheckpointError(
                    f"{self.name} is refused: it has {_REFUSED_LAYERS.get(kind, unknown)}."
                )
        if (count := len(layers.get("model", []))) != 1:
            raise CheckpointError(f"{self.name} has {count} model layers, and must have one.")

    def _blob(self, digest: str) -> Path:
        if not (match := _DIGEST.fullmatch(digest)):
            raise ValueError(f"{digest[:80]!r} is not a digest")
        return self.path / f"sha256-{match[1]}"

    def _require(self, blob: Path) -> None:
        if not self._is_here(blob.name):
            raise CheckpointError(
                f"{self.name} lacks its layer {blob}. Run "
                f"`ollama pull {self.name.removeprefix(PREFIX)}`."
            )

    def _text(self, kind: str, blobs: list[Path]) -> str | None:
        """Returns the last of these layers, which is the one that Ollama follows."""
        if not blobs:
            return None
        self._require(blobs[-1])
        with self._parsing(kind):
            return _read_small(blobs[-1]).decode()

    def _json(self, kind: str, blobs: list[Path], expected: type) -> Any:
        with self._parsing(kind):
            value = json.loads(self._text(kind, blobs) or "null")
            if not isinstance(value, expected | None):
                raise ValueError(f"it is not a JSON {'list' if expected is list else 'object'}")
        return value or expected()

    @contextmanager
    def _parsing(self, part: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(
                f"Cannot read the {part} of {self.name}: {one_line(error)}. Pull it again."
            ) from error


def _read_small(path: Path) -> bytes:
    file = LocalFile(path)
    if file.size > _MOST_SMALL_BYTES:
        raise ValueError(f"it passes the limit of {format_size(_MOST_SMALL_BYTES)}")
    return file.read(0, file.size)


def _stores() -> list[Path]:
    """Returns the folders to search. Ollama strips spaces and quotes from its variables."""
    if named := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(named).expanduser().absolute()]
    return [Path.home() / ".ollama" / "models", SYSTEM_STORE]


def _find_manifest(name: str) -> tuple[Path, Path]:
    """Returns the store and the manifest. As in Ollama, the case of a name does not count."""
    if not (match := _NAME.fullmatch(name.removeprefix(PREFIX))):
        raise CheckpointError(
            f"{name!r} is not a name of Ollama's. Write it as `ollama list` does, as in "
            f"{PREFIX}qwen3:30b or {PREFIX}hf.co/org/repo:Q4_K_M."
        )
    host, namespace, model, tag = match.groups()
    wanted = "/".join((host or _HOST, namespace or _NAMESPACE, model, tag or _TAG))
    stored: list[str] = []
    for store in _stores():
        folder = store / "manifests"
        remedy = "The service's store is open to the group ollama; OLLAMA_MODELS names another."
        with explaining_os_errors(f"Cannot read {folder}", remedy, kind=CheckpointError):
            names = _manifests_in(folder)
        if found := [each for each in names if each.lower() == wanted.lower()]:
            return store, folder / (wanted if wanted in found else found[0])
        stored += map(_shortest, names)
    listed = sorted(set(stored), key=lambda each: (model.lower() not in each.lower(), each))
    raise CheckpointError(
        f"Ollama has not stored {_shortest(wanted)} in {' or '.join(map(str, _stores()))}. Run "
        f"`ollama pull {_shortest(wanted)}`, or set OLLAMA_MODELS to its folder."
        + (" It has:" if listed else "")
        + "".join(f"\n  {PREFIX}{each}" for each in listed[:_MOST_LISTED])
    )


def _manifests_in(folder: Path) -> list[str]:
    try:
        hosts = list(folder.iterdir())  # Unlike a glob, this reports a lack of permission.
    except (FileNotFoundError, NotADirectoryError):
        return []
    paths = (path for host in hosts for path in host.glob("*/*/*"))
    return sorted(str(path.relative_to(folder)) for path in paths if os.path.isfile(path))


def _shortest(manifest: str) -> str:
    """Returns the name that `ollama list` shows for a manifest's path."""
    model, _, tag = manifest.rpartition("/")
    return f"{model.removeprefix(f'{_HOST}/{_NAMESPACE}/').removeprefix(f'{_HOST}/')}:{tag}"
