"""Counts the architectures that open from a GGUF file alone and match transformers.

    python -m benchmarks.formats.gguf_architectures LLAMA_CPP [--library DIR] [--only TYPE ...]

It finds every text model that both llama.cpp's converter and the installed transformers know. The
converter writes a tiny model of each in float32, and offload opens the file with no config. The
logits of a prompt and of cached steps must be transformers' own. With llama.cpp's built library,
the count is of the files that llama.cpp itself runs. tests/support/gguf_cases/ has the settings of
the models that need some, and variants of them, which must not be wrong but are not counted.
"""

import argparse
import gc
import hashlib
import inspect
import io
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from enum import StrEnum
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from support import gguf_cases
from support.gguf_cases import answers, case_config, case_model, case_of, cases, write_sample
from support.tiny import relative_error, token_ids, write_tiny
from transformers.models.auto import modeling_auto

import offload
from benchmarks.formats.llama_cpp_source import Converter, Library
from offload.base.errors import one_line

LEAST_SHARE = 0.9
TOLERANCE = 1e-4  # of the largest logit
PROMPT = token_ids(1, 40)  # it passes the end of a sliding window
SECONDS = 300  # for one step


class Outcome(StrEnum):
    MATCH = "match"
    REFUSED = "refused"
    CRASHED = "CRASHED"
    WRONG = "WRONG"
    NOT_CONVERTED = "not converted"


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str = ""
    llama_cpp_failure: str | None = None
    llama_cpp_error: float | None = None  # of its own logits, against transformers'


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, metavar="LLAMA_CPP", help="a checkout of llama.cpp")
    parser.add_argument("--library", type=Path, metavar="DIR", help="the folder of libllama")
    parser.add_argument("--only", nargs="+", metavar="TYPE", help="model types, or variants")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keeps the converted files")
    parser.add_argument("--samples", action="store_true", help="renew the tests' converted files")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    arguments = parser.parse_args()
    if not (arguments.source / "convert_hf_to_gguf.py").is_file():
        parser.error(f"{arguments.source} has no convert_hf_to_gguf.py")

    converter = Converter(arguments.source.resolve())
    types = shared_types(converter)
    names = [*types, *(name for name in cases() if name not in types and _is_installed(name))]
    if unknown := sorted(set(arguments.only or ()) - set(names)):
        parser.error(f"llama.cpp or transformers does not know {', '.join(unknown)}")

    verdicts = {}
    with tempfile.TemporaryDirectory() as scratch:
        library = None
        if arguments.library:
            library = Library(arguments.source, arguments.library.resolve(), Path(scratch))
        trial = Trial(converter, library, arguments.cache or Path(scratch), arguments.verbose)
        prepare_to_fork(Path(scratch))
        for name in arguments.only or names:
            verdicts[name] = trial.run(name)
            print(f"{name}: {_sentence(verdicts[name])}", file=sys.stderr, flush=True)
            if arguments.samples and verdicts[name].outcome is Outcome.MATCH:
                write_sample(name, trial.path_of(name))
    gc.unfreeze()
    return 0 if report(verdicts, types, arguments.json) else 1


def shared_types(converter: Converter) -> list[str]:
    """Returns the model types that the converter takes, with one for each kind of text model."""
    convertible = {name.lower() for name in converter.class_names}
    by_class: dict[str, str] = {}
    for classes in (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        for name, model_class in classes.items():
            if model_class.lower() in convertible and not name.endswith("_assistant"):
                by_class.setdefault(name, model_class)
    by_text_type: dict[str, str] = {}
    for name in by_class:
        text_type = _text_type(name)
        by_text_type.setdefault(
            text_type, text_type if text_type in {*by_class, *cases()} else name
        )
    # The converter reaches a few types only under another class's name, which their cases give.
    renamed = [name for name in cases() if name in transformers.CONFIG_MAPPING]
    return sorted({*by_text_type.values(), *renamed})


def _text_type(name: str) -> str:
    config_class = transformers.CONFIG_MAPPING[name]
    text_class = config_class.sub_configs.get("text_config", config_class)
    return getattr(text_class, "model_type", None) or config_class().get_text_config().model_type


def _is_installed(name: str) -> bool:
    return case_of(name).model_type in transformers.CONFIG_MAPPING


def prepare_to_fork(scratch: Path) -> None:
    """Quiets this process, and runs one model so that no child has imports to make."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    gc.freeze()  # a load collects garbage, which would walk all of torch each time
    write_tiny(scratch / "first")
    model = offload.load(scratch / "first", dtype=torch.float32, gpu=0)
    answers(model, PROMPT)
    offload.close(model)
    gc.freeze()


class Trial:
    """Converts and compares one model at a time, each step in a child process."""

    def __init__(
        self, converter: Converter, library: Library | None, cache: Path, is_verbose: bool
    ) -> None:
        self._converter, self._library = converter, library
        self._cache, self._is_verbose = cache, is_verbose
        cache.mkdir(parents=True, exist_ok=True)

    def path_of(self, name: str) -> Path:
        return self._cache / f"{name}.gguf"

    def run(self, name: str) -> Verdict:
        path = self.path_of(name)
        if failure := self._in_child(self._convert, name, path, failure=Outcome.NOT_CONVERTED):
            return failure
        verdict = self._in_child(self._compare, path, failure=Outcome.CRASHED)
        assert verdict is not None
        if self._library is None:
            return verdict
        try:
            logits = self._library.logits(path, PROMPT[0].tolist())
        except RuntimeError as error:
            return verdict._replace(llama_cpp_failure=str(error))
        expected = torch.load(path.with_suffix(".pt"))[: len(logits), : logits.shape[1]]
        return verdict._replace(llama_cpp_error=relative_error(logits, expected))

    def _convert(self, name: str, path: Path) -> None:
        """Writes the file and transformers' logits, unless the cache has them for this recipe."""
        case, stamp = case_of(name), path.with_suffix(".recipe")
        code = [gguf_cases, inspect.getmodule(Converter)]
        if case.publish or case.adjust:  # What they do may be anywhere among the cases.
            code += gguf_cases.modules()
        parts = [self._converter.version, case_config(name), case.published, case.flags]
        parts += [case.model_class, *map(inspect.getsource, code)]
        recipe = hashlib.sha256(repr(parts).encode()).hexdigest()
        if stamp.exists() and stamp.read_text() == recipe:
            return
        stamp.unlink(missing_ok=True)
        model = case_model(name)
        expected = answers(model, PROMPT)
        if not (expected.isfinite().all() and expected.std() > 0):
            raise ValueError("transformers' logits are constant or not finite.")
        torch.save(expected, path.with_suffix(".pt"))
        with tempfile.TemporaryDirectory() as folder:
            (checkpoint := Path(folder) / "tiny").mkdir()
            self._converter.convert(model, case, checkpoint, path)
        stamp.write_text(recipe)

    def _compare(self, path: Path) -> Verdict:
        expected = torch.load(path.with_suffix(".pt"))
        try:
            logits = answers(offload.load(path, dtype=torch.float32, gpu=0), PROMPT)
        except offload.OffloadError as error:
            return Verdict(Outcome.REFUSED, self._describe(error))
        error = relative_error(logits, expected) if logits.shape == expected.shape else float("inf")
        return Verdict(Outcome.MATCH if error < TOLERANCE else Outcome.WRONG, f"by {error:.1g}")

    def _in_child(
        self, step: Callable[..., Verdict | None], *arguments: object, failure: Outcome
    ) -> Verdict | None:
        def send(sender: Connection) -> None:
            noise = sys.stderr if self._is_verbose else io.StringIO()
            with redirect_stdout(noise), redirect_stderr(noise):
                try:
                    sender.send(step(*arguments))
                except (Exception, SystemExit) as error:
                    sender.send(Verdict(failure, self._describe(error)))

        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=send, args=(sender,))
        child.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(SECONDS) else Verdict(failure, "no answer")
        except EOFError:
            child.join()
            return Verdict(failure, f"the process ended with status {child.exitcode}")
        finally:
            receiver.close()
            child.kill()
            child.join()

    def _describe(self, error: BaseException) -> str:
        traceback.print_exception(error)
        if isinstance(error, offload.OffloadError):
            return str(error)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        return f"{type(error).__name__} at {place}: {one_line(error)}"


def _sentence(verdict: Verdict) -> str:
    own = f"{verdict.outcome}, {verdict.detail[:400]}"
    if verdict.llama_cpp_failure:
        return f"{own} [not run by llama.cpp: {verdict.llama_cpp_failure}]"
    if verdict.llama_cpp_error is not None:
        return f"{own} [llama.cpp is off by {verdict.llama_cpp_error:.1g}]"
    return own


def report(verdicts: dict[str, Verdict], types: list[str], as_json: bool) -> bool:
    """Prints the count, and returns whether it meets the target."""
    groups = {
        each: [n for n in verdicts if verdicts[n].outcome is each and n in types]
        for each in Outcome
    }
    not_run = [name for name in types if name in verdicts and verdicts[name].llama_cpp_failure]
    counted = [
        n for n in verdicts if n in types and n not in not_run + groups[Outcome.NOT_CONVERTED]
    ]
    matches = len(set(counted) & set(groups[Outcome.MATCH]))
    faults = [n for n in verdicts if verdicts[n].outcome in (Outcome.WRONG, Outcome.CRASHED)]
    is_met = matches >= LEAST_SHARE * len(counted) and not faults
    if as_json:
        summary = {"transformers": transformers.__version__, "target_met": is_met}
        summary |= {"matches": matches, "counted": len(counted)}
        details = {name: verdict._asdict() for name, verdict in verdicts.items()}
        print(json.dumps(summary | {"models": details}, indent=2))
        return is_met
    for title, names in (groups | {"not run by llama.cpp": not_run}).items():
        listed = f": {', '.join(names)}" if names and title is not Outcome.MATCH else ""
        print(f"{len(names):>4} {title}{listed}")
    is_run = any(each.llama_cpp_error is not None for each in verdicts.values())
    print(
        f"{'met' if is_met else 'MISSED'}: {matches} open alone and match, of the {len(counted)} "
        f"that llama.cpp converts{' and runs' if is_run else ''} (target: {LEAST_SHARE:.0%}). "
        f"Wrong or crashed, with variants: {', '.join(faults) or 'none'}."
    )
    return is_met


if __name__ == "__main__":
    sys.exit(main())
