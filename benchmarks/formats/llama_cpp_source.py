"""llama.cpp's converter and its library, used from a checkout of its source."""

import hashlib
import importlib
import json
import logging
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from support.gguf_cases import Case
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast


class Converter:
    """The converter, imported once. It has its own `gguf`, which is newer than the installed one
    that offload must work with, and so is hidden from everything else in this process."""

    def __init__(self, source: Path) -> None:
        if "gguf" in sys.modules:
            raise RuntimeError("The converter must be imported before the installed gguf is.")
        path = list(sys.path)
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        self._script = importlib.import_module("convert_hf_to_gguf")
        self._package = importlib.import_module("conversion")
        self._package.load_all_models()
        sys.path[:] = path
        own = [name for name in sys.modules if name.partition(".")[0] == "gguf"]
        self._gguf = {name: sys.modules.pop(name) for name in own}
        self.class_names: list[str] = list(self._package.TEXT_MODEL_MAP)
        files = sorted([*source.glob("conversion/*.py"), *source.glob("gguf-py/gguf/*.py")])
        self.version = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()

    def convert(self, model: Any, case: Case, folder: Path, target: Path) -> None:
        """Writes a float32 GGUF file. It changes this process for good, so call it in a child."""
        model.save_pretrained(folder)
        write_ascii_tokenizer(folder, model.config.get_text_config().vocab_size)
        config = json.loads((folder / "config.json").read_text())
        spellings = {name.lower(): name for name in self.class_names}
        if (name := config["architectures"][0]) not in self.class_names:
            config["architectures"] = [spellings.get(name.lower(), name)]
        (folder / "config.json").write_text(json.dumps(config | case.published))
        if case.publish:
            case.publish(folder)

        sys.modules.update(self._gguf)
        self._accept_any_tokenizer(model.config.get_text_config().vocab_size)
        self._keep_published(case.published)
        logging.disable(logging.WARNING)
        options = ["--outtype", "f32", "--no-lazy", "--outfile", str(target), *case.flags]
        sys.argv = ["convert_hf_to_gguf.py", str(folder), *options]
        self._script.main()

    def _accept_any_tokenizer(self, size: int) -> None:
        """The converter knows vocabularies by their hashes, and expects each model's own kind."""
        text_model = self._package.TextModel
        text_model.get_vocab_base_pre = lambda *_: "gpt-2"
        AutoTokenizer.from_pretrained = lambda folder, **_: PreTrainedTokenizerFast.from_pretrained(
            folder
        )
        sys.modules["gguf"].LlamaHfVocab = lambda _: SimpleNamespace(vocab_size=size)
        for module in (self._script, self._package.base):  # Only Mistral's vocabulary needs it.
            vars(module)["_mistral_common_installed"] = True
        classes = [text_model]
        for each in classes:
            each.set_vocab = text_model._set_vocab_gpt2
            classes += each.__subclasses__()

    def _keep_published(self, entries: dict[str, Any]) -> None:
        """The converter reads a config through transformers if it can, which renames or drops some
        entries. Published files come from configs that it read as they were."""
        base = self._package.ModelBase
        load = base.load_hparams
        base.load_hparams = staticmethod(lambda *args, **kwargs: load(*args, **kwargs) | entries)


def write_ascii_tokenizer(folder: Path, size: int) -> None:
    """Writes a byte-level vocabulary of ASCII, with one merge, and fills it up to this size."""
    letters = [each for each in sorted(pre_tokenizers.ByteLevel.alphabet()) if each.isascii()]
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *letters, "Ġ", "Ċ", "Ġt"]
    tokens += [f"<{index}>" for index in range(len(tokens), size)]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [("Ġ", "t")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


class Library:
    """A build of llama.cpp, which runs each file in a process of its own since it may abort."""

    def __init__(self, source: Path, library: Path, scratch: Path) -> None:
        self._program = scratch / "llama_probe"
        headers = [f"-I{source / each}" for each in ("include", "ggml/include")]
        linking = [f"-L{library}", f"-Wl,-rpath,{library}", "-lllama"]
        code = Path(__file__).with_name("llama_probe.c")
        subprocess.run(["cc", "-w", *headers, code, *linking, "-o", self._program], check=True)

    def logits(self, path: Path, ids: list[int], adapter: Path | None = None) -> torch.Tensor:
        """Returns a row for each token."""
        files = ("lora", path, adapter) if adapter else ("logits", path)
        rows = bytearray(self._run(*files, *map(str, ids)))
        return torch.frombuffer(rows, dtype=torch.float32).view(len(ids), -1)

    def token_ids(self, path: Path, texts: list[str]) -> list[list[int]]:
        lines = self._run("tokens", path, *texts).splitlines()
        return [list(map(int, line.split())) for line in lines]

    def _run(self, *arguments: str | Path) -> bytes:
        """Returns the output, or raises RuntimeError with llama.cpp's complaint."""
        command, environment = [self._program, *arguments], {"GGML_NO_BACKTRACE": "1"}
        done = subprocess.run(command, capture_output=True, check=False, env=environment)
        if done.returncode:
            complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise RuntimeError(complaint or f"it ended with status {done.returncode}")
        return done.stdout
