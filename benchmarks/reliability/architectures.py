"""Compares offload with transformers on a tiny random checkpoint of every causal LM type.

    python -m benchmarks.reliability.architectures [TYPE ...] [--json]

Each type gives its logits for a forward pass and for each step of a greedy `generate`, in float32:
first with all weights resident, then at the least budget, with weights streamed, prompts split and
the KV cache in blocks. It needs the `dev` extra.
"""

import argparse
import gc
import io
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from multiprocessing.connection import Connection

import torch
import transformers
from support.comparison import Outcome, Verdict, compare
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

LEAST_SHARE = 0.95
FAULTS = (Outcome.CRASHED, Outcome.WRONG, Outcome.UNTESTED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", metavar="TYPE", help="by default, all of them")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each type")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.types) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()):
        parser.error(f"transformers has no causal LM of the type {', '.join(unknown)}")

    prepare_to_fork()
    verdicts = {}
    for name in arguments.types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        verdicts[name] = verdict = compare_in_child(name, arguments.timeout)
        print(f"{name}: {verdict.outcome}. {verdict.detail}".strip(), file=sys.stderr, flush=True)

    names = {each: [n for n in verdicts if verdicts[n].outcome is each] for each in Outcome}
    runnable, matches = len(verdicts) - len(names[Outcome.UNRUNNABLE]), len(names[Outcome.MATCH])
    is_met = matches >= LEAST_SHARE * runnable and not any(names[each] for each in FAULTS)
    if arguments.json:
        report = {
            "transformers": transformers.__version__,
            "target_met": is_met,
            "counts": {outcome: len(own) for outcome, own in names.items()},
            "types": {name: verdict._asdict() for name, verdict in verdicts.items()},
        }
        print(json.dumps(report, indent=2))
    else:
        for outcome, own in names.items():
            listed = f": {', '.join(own)}" if own and outcome is not Outcome.MATCH else ""
            print(f"{len(own):>4} {outcome}{listed}")
        print(
            f"{'met' if is_met else 'MISSED'}: {matches} match of the {runnable} that transformers "
            f"{transformers.__version__} runs (target: {LEAST_SHARE:.0%}, and the rest refused)"
        )
    return 0 if is_met else 1


def prepare_to_fork() -> None:
    """Quiets this process, and runs one comparison so that no child has imports to make."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("offload").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    gc.freeze()  # a load collects garbage, which would walk all of torch each time
    with tempfile.TemporaryDirectory() as folder:
        compare(folder, "llama")
    gc.freeze()


def compare_in_child(name: str, seconds: float) -> Verdict:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        child = context.Process(target=_send_verdict, args=(sender, folder, name))
        child.start()
        sender.close()
        try:
            if not receiver.poll(seconds):
                return Verdict(Outcome.CRASHED, f"no answer in {seconds:g} s")
            return receiver.recv()
        except EOFError:
            child.join()
            return Verdict(Outcome.CRASHED, f"the process ended with status {child.exitcode}")
        finally:
            child.kill()
            child.join()


def _send_verdict(sender: Connection, folder: str, name: str) -> None:
    with redirect_stdout(io.StringIO()):  # some models print
        sender.send(compare(folder, name))


if __name__ == "__main__":
    sys.exit(main())
