"""Provides the benchmarks' models, texts and peers' programs. Each is made once, on demand."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import module_command

HUB_IDS = {
    "small": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dense": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "moe": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
TRUE_SHAPES = {
    "hybrid": "qwen3.5-35b-a3b --layers 12",
    "hybrid40": "qwen3.5-35b-a3b --layers 40",
    "hybrid4": "qwen3.5-35b-a3b --layers 4",
    "head": "qwen3.5-35b-a3b --layers 12 --head",
    "qwen4": "qwen4-35b-a3b --layers 12",
    "qwen3": "qwen3-30b-a3b --layers 12",
    "iq3": "qwen3-30b-a3b --layers 12 --experts IQ3_XXS",
    "iq2": "qwen3-30b-a3b --layers 12 --experts IQ2_XXS",
    "iq1": "qwen3-30b-a3b --layers 12 --experts IQ1_S",
}
_PATTERNS = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"]


class MissingError(Exception):
    """A file is missing that only the user can provide."""


class Materials:
    """Maps a name to a path, and makes the file if it is not there yet.

    A name is a model, such as `dense` or the widened `moe*4`, with any of the endings `.gguf`,
    `.q4.gguf`, `.long.gguf`, `.weights` and `.profile`; a true shape with `.gguf`; one of fortunes'
    texts; a program of llama.cpp; or its folders `llama.source`, `llama.templates` and
    `llama.library`.
    """

    def __init__(self, folder: Path, llama_cpp: Path | None, fortunes: Path) -> None:
        self._folder, self._llama_cpp, self._fortunes = folder, llama_cpp, fortunes

    def __getitem__(self, name: str) -> Path:
        model, _, kind = name.partition(".")
        if name.startswith("llama-"):
            return self._llama_cpp_file(f"build/bin/{name}")
        if name == "llama.source":
            return self._llama_cpp_file("convert_hf_to_gguf.py").parent
        if name == "llama.templates":
            return self["llama.source"] / "models" / "templates"
        if name == "llama.library":
            return self["llama-bench"].parent
        if kind == "weights":
            return max(self[model].glob("*.safetensors"), key=lambda each: each.stat().st_size)
        if name in HUB_IDS:
            from huggingface_hub import snapshot_download

            options = {"allow_patterns": _PATTERNS, "ignore_patterns": "*/*"}
            return Path(snapshot_download(HUB_IDS[name], **options))
        makers = {
            "": self._widen,
            "gguf": self._write_shape if model in TRUE_SHAPES else self._convert,
            "q4.gguf": self._quantize,
            "long.gguf": self._lengthen,
            "profile": self._calibrate,
            "txt": self._copy_text,
        }
        return self._once(name.replace("*", "-x"), lambda target: makers[kind](model, target))

    def _once(self, name: str, make: Callable[[Path], None]) -> Path:
        if not (path := self._folder / name).exists():
            unfinished = self._folder / "unfinished"
            shutil.rmtree(unfinished / name, ignore_errors=True)
            unfinished.mkdir(parents=True, exist_ok=True)
            print(f"Making {path}", file=sys.stderr, flush=True)
            make(unfinished / name)
            (unfinished / name).rename(path)
        return path

    def _widen(self, model: str, target: Path) -> None:
        base, factor = model.split("*")
        _run(*module_command("models.widen"), HUB_IDS[base], factor, target)

    def _write_shape(self, model: str, target: Path) -> None:
        shape, *flags = TRUE_SHAPES[model].split()
        _run(*module_command("models.true_shape"), shape, target, *flags)

    def _convert(self, model: str, target: Path) -> None:
        converter = self._llama_cpp_file("convert_hf_to_gguf.py")
        _run(sys.executable, converter, self[model], "--outtype", "bf16", "--outfile", target)

    def _quantize(self, model: str, target: Path) -> None:
        _run(self["llama-quantize"], self[f"{model}.gguf"], target, "Q4_K_M")

    def _lengthen(self, model: str, target: Path) -> None:
        """Raises a Llama's context beyond what it was trained for."""
        converter = self._llama_cpp_file("convert_hf_to_gguf.py")
        _run(sys.executable, converter, self[model], "--outtype", "q8_0", "--outfile", target)
        setting = "--force", target, "llama.context_length", 32768
        _run(sys.executable, "-m", "gguf.scripts.gguf_set_metadata", *setting)

    def _calibrate(self, model: str, target: Path) -> None:
        flags = "--output", target, "--tokens", 2048
        _run(sys.executable, "-m", "offload", "calibrate", self[model], *flags)

    def _copy_text(self, name: str, target: Path) -> None:
        if not (source := self._fortunes / name).is_file():
            raise MissingError(
                f"{source} is missing: install Debian's fortunes, or give --fortunes"
            )
        target.write_bytes(source.read_bytes()[:120_000])

    def _llama_cpp_file(self, name: str) -> Path:
        if not self._llama_cpp or not (path := self._llama_cpp / name).is_file():
            raise MissingError(f"--llama-cpp must name a built source tree that has {name}")
        return path


def _run(*command: object) -> None:
    subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
