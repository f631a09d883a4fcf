"""Checks exported adapters and merged models of every architecture against llama.cpp itself.

    python -m benchmarks.formats.gguf_export LLAMA_CPP --library DIR [--only NAME ...]

Each of the converter's tiny samples gets a random LoRA on all of its matrices. In offload, the
merged file must score as PEFT's modules do. Each kind of matrix is then given to llama.cpp alone,
to find those that it ignores, which offload must refuse. The rest, as one adapter, must score in
each engine as their merge does. Where the two engines agree on the base, they must on these too.
"""

import argparse
import logging
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from support.exports import adaptable, open_lora, random_lora
from support.gguf_cases import CASE_SAMPLES, case_sample
from support.tiny import relative_error, token_ids

import offload
from benchmarks.formats.llama_cpp_source import Library
from offload.base.errors import one_line
from offload.config import Options
from offload.loading.gguf.unadapted import is_adapted_by_llama_cpp
from offload.loading.inspection import inspect_model
from offload.training.export import adapter
from offload.training.export.factors import PlacedLora
from offload.training.export.model import ModelExport
from offload.training.lora_reading import Target

PROMPT = token_ids(1, 12)
TOLERANCE = 1e-3  # of the largest logit


class Verdict(NamedTuple):
    faults: list[str]
    summary: str


class Trial:
    """One architecture's sample, with an adapter on all of its matrices."""

    def __init__(self, name: str, library: Library, folder: Path) -> None:
        self._library, self._folder = library, folder
        self._base, self._lora = case_sample(folder, name), folder / "lora"
        self._plain = self._theirs(self._base)
        model = inspect_model(self._base, Options(gpu=0)).build(has_data=True).model
        modules, stacks = adaptable(model, has_routers=True)
        # transformers multiplies by this weight without calling its module.
        modules = [each for each in modules if not each.endswith("dt_proj")]
        head = [] if model.config.tie_word_embeddings else ["lm_head"]
        random_lora(model, self._lora, modules + head, stacks, size=1 / 16)
        self._inspection, self._stored, self._placement = open_lora(self._base, self._lora)

    def run(self) -> Verdict:
        merged = self._merged(self._stored.targets)
        ours = self._ours(merged)
        errors = {"merged": relative_error(ours, self._ours(self._base, adapter=self._lora))}
        between = relative_error(self._theirs(merged), ours)
        # llama.cpp computes some samples otherwise than transformers does, or with less precision.
        if (of_base := relative_error(self._plain, self._ours(self._base))) < TOLERANCE / 10:
            errors["merged in llama.cpp"] = between
        faults = []
        taken, refused, needless = list[Target](), [], []
        for roles, targets in self._targets_by_roles().items():
            has_effect = not torch.equal(self._adapted(targets), self._plain)
            architecture, kind = self._placement.architecture, "+".join(roles)
            if all(is_adapted_by_llama_cpp(architecture, f"{each}.weight") for each in roles):
                taken += targets
                is_idle = "indexer" in kind  # In so short a prompt, it selects every token.
                faults += [] if has_effect or is_idle else [f"{architecture} ignores {kind}"]
            else:
                (needless if has_effect else refused).append(kind)
        adapted, merged = self._adapted(taken), self._merged(taken)
        errors["adapter in llama.cpp"] = relative_error(adapted, self._theirs(merged))
        ours = self._ours(self._base, adapter=self._folder / "adapter.gguf")
        errors["adapter"] = relative_error(ours, self._ours(merged))
        # Over quantized weights both engines round the activations, and over merged ones neither.
        allowed = 20 * TOLERANCE if self._inspection.quant_types else TOLERANCE
        faults += [f"{name} is off" for name, error in errors.items() if error > allowed]
        summary = ", ".join(f"{name} {error:.1g}" for name, error in errors.items())
        summary += f"; the engines differ by {of_base:.1g} on the base"
        summary += f"; ignored and refused: {', '.join(refused)}" if refused else ""
        summary += f"; refused, with some effect: {', '.join(needless)}" if needless else ""
        return Verdict(faults, summary)

    def _targets_by_roles(self) -> dict[tuple[str, ...], list[Target]]:
        roles, found = defaultdict(list), defaultdict(list)
        for name, pieces in self._placement.pieces.items():
            for piece in pieces:
                roles[piece.name].append(re.sub(r"^blk\.\d+\.|\.weight$", "", name))
        for target in self._stored.targets:
            found[tuple(roles[target.parameter])].append(target)
        return found

    def _merged(self, targets: list[Target]) -> Path:
        lora = PlacedLora(replace(self._stored, targets=targets), self._placement)
        export = ModelExport(self._inspection.checkpoint, self._placement, {}, lora=lora)
        return self._write(export, "merged.gguf")

    def _adapted(self, targets: list[Target]) -> torch.Tensor:
        with mock.patch.object(adapter, "is_adapted_by_llama_cpp", return_value=True):
            export = adapter.AdapterExport(replace(self._stored, targets=targets), self._placement)
        return self._theirs(self._base, self._write(export, "adapter.gguf"))

    def _write(self, export: ModelExport | adapter.AdapterExport, name: str) -> Path:
        (path := self._folder / name).unlink(missing_ok=True)
        export.write(path, torch.float32, is_private=False)
        return path

    def _theirs(self, path: Path, lora: Path | None = None) -> torch.Tensor:
        return self._library.logits(path, PROMPT[0].tolist(), lora)

    @torch.no_grad()
    def _ours(self, path: Path, **options: Any) -> torch.Tensor:
        model = offload.load(path, dtype=torch.float32, gpu=0, **options)
        logits = model(PROMPT).logits[0, :, : self._plain.shape[1]]
        offload.close(model)
        return logits


def main() -> int:
    names = sorted(path.name.removesuffix(".gguf.xz") for path in CASE_SAMPLES.iterdir())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, metavar="LLAMA_CPP", help="a checkout of llama.cpp")
    parser.add_argument("--library", type=Path, required=True, help="the folder of libllama")
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help="samples")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(logging.CRITICAL)
    warnings.simplefilter("ignore")
    right, wrong, unchecked = [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        library = Library(arguments.source, arguments.library.resolve(), Path(scratch))
        for name in arguments.only or names:
            (folder := Path(scratch, name)).mkdir()
            try:
                trial = Trial(name, library, folder)
            except Exception as error:  # llama.cpp cannot run the sample, or PEFT cannot adapt it.
                print(f"{name}: not checked: {one_line(error)}", flush=True)
                unchecked.append(name)
                continue
            try:
                faults, summary = trial.run()
            except (RuntimeError, offload.OffloadError) as error:
                faults, summary = [one_line(error)], "it failed"
            print(
                f"{name}: {summary}", *(f"WRONG: {each}" for each in faults), sep="; ", flush=True
            )
            (wrong if faults else right).append(name)
    print(f"{len(right)} match. Not checked: {', '.join(unchecked) or 'none'}.")
    print(f"{'MISSED' if wrong else 'met'}: wrong: {', '.join(wrong) or 'none'}.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
