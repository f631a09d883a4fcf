"""Takes every published figure of the CPU again, beside its peer, and lists each with its target.

    python benchmarks/rerun.py OUT_DIR --llama-cpp SOURCE_TREE [--only 'moe/*' ...] [--list]

OUT_DIR gets a log for each run, the table targets.md, and the converted and widened models (about
100 GB for all). A run that has a log is not repeated, so this goes on where it was stopped. It
needs a machine without swap, with nothing else running. gpu_check.py does the same for a GPU.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # This file is run by its path.
from benchmarks import module_command
from benchmarks.common.materials import Materials, MissingError

_BENCH = "--llama-bench {llama-bench} --gguf {dense.gguf}"
_FREE = "{llama-bench} --free"
_PERPLEXITY = "offload bench {moe} --perplexity {literature.txt} --chunks 8"
_SCIENCE, _LITERATURE = "--text {science.txt}", "--text {literature.txt}"
# The targets for decoding and for prefill, as ratios to llama.cpp.
_LEAST_OF_SHAPES = {
    "hybrid": "1.25 2",
    "qwen3": "1.25 2",
    "qwen4": "1.1 1.5",
    "iq3": "1 1",
    "iq2": "1 1",
    "iq1": "1 1",
}

# A run starts with `offload` or a module of this package. `Materials` fills in the braces.
RUNS = {
    "dense/curve": "offload bench {dense} --free 2.2GB,3GB,4.4GB --against llama.cpp "
    f"--prompt-tokens 32 --max-tokens 16 --plot speed.png {_BENCH}",
    **{f"dense/{part}": f"decoding.dense {part} {_BENCH}" for part in ("free", "fits", "budgets")},
    "dense/fp12": "formats.fp12 {dense} --free 2.2GB",
    "dense/fp12-fits": "formats.fp12 {dense}",
    "dense/cold-start": "decoding.cold_start {dense} {dense.gguf} {llama-completion} "
    + _LITERATURE,
    "decode/dense": f"decoding.in_ram {{dense}} {{dense.gguf}} {_LITERATURE} --most-ms 3",
    "decode/dense-q4": "decoding.in_ram {dense.q4.gguf} {dense.q4.gguf} "
    f"{_LITERATURE} --most-ms 3",
    "decode/moe": f"decoding.in_ram {{moe}} {{moe.gguf}} {_LITERATURE}",
    "decode/moe-q4": f"decoding.in_ram {{moe.q4.gguf}} {{moe.q4.gguf}} {_LITERATURE} --least 0.9",
    "decode/wide-q4": f"decoding.in_ram {{moe*4.q4.gguf}} {{moe*4.q4.gguf}} {_LITERATURE}",
    **{
        f"shapes/{name}": f"decoding.true_shapes {{{name}.gguf}} {{llama-bench}} --least {least}"
        for name, least in _LEAST_OF_SHAPES.items()
    },
    "shapes/qwen4-long": "decoding.true_shapes {qwen4.gguf} {llama-bench} --depth 8192 "
    f"--least {_LEAST_OF_SHAPES['qwen4']}",
    "shapes/hybrid-3GB": f"decoding.true_shapes {{hybrid.gguf}} {_FREE} 3GB --least 3.5 1.7",
    "shapes/hybrid-whole": f"decoding.true_shapes {{hybrid40.gguf}} {_FREE} 8GB",
    "shapes/qwen3-2.5GB": f"decoding.true_shapes {{qwen3.gguf}} {_FREE} 2.5GB --least 5.5 1.7",
    "shapes/limit": "experts.ablation {qwen3.gguf} --ram 2GB --limit --made-up",
    "shapes/long-prompt": "decoding.long_prompt {hybrid.gguf} --ram 2.5GB",
    "moe/fits": "experts.moe fits {moe} {moe.gguf}",
    **{f"moe/{free}": f"experts.moe {free} {{moe*4}} {{moe*4.gguf}}" for free in ("5.5GB", "3GB")},
    "moe/beyond-ram": "offload bench {moe*16} --prompt-tokens 32 --repeats 1",
    "moe/replay": "experts.replay",
    "moe/ablation": "experts.ablation {moe*4.q4.gguf} --ram 1.4GB",
    "moe/limit": "experts.ablation {moe*4.q4.gguf} --ram 1.4GB --limit",
    "quantized/2GB": "formats.quantized 2GB {moe*4.q4.gguf}",
    "quantized/fits-wide": "formats.quantized fits {moe*4.q4.gguf}",
    "quantized/fits-dense": "formats.quantized fits {dense.q4.gguf}",
    **{
        f"quantized/perplexity-{model}": f"formats.quantized perplexity {{{model}.q4.gguf}} "
        f"{_LITERATURE} --llama-perplexity {{llama-perplexity}}"
        for model in ("dense", "moe")
    },
    **{
        f"quantized/quality-{name}": f"{_PERPLEXITY} --quantize {name}"
        for name in ("fp12", "q8_0", "q4_k")
    },
    "quantized/quality-stored": _PERPLEXITY,
    "drafts/model": "decoding.speculation draft {dense} {small} --ggufs {dense.gguf} {small.gguf} "
    "--free 2.2GB --chains 15",
    "drafts/ngram": "decoding.speculation ngram {dense} --free 2.2GB",
    "drafts/ngram-moe": "decoding.speculation ngram {moe*4.q4.gguf} --free 2GB --edit-target 1.5",
    "drafts/ngram-moe-limit": "experts.chains {moe*4.q4.gguf}",
    "drafts/scripted": "decoding.speculation scripted {hybrid.gguf} --repeats 5",
    "drafts/passes": "decoding.speculation passes {hybrid.gguf}",
    "drafts/head": "decoding.speculation scripted {hybrid.gguf} --head {head.gguf} --repeats 7",
    "drafts/useless-head": "decoding.speculation scripted {hybrid.gguf} --head {head.gguf} "
    "--acceptance 0 --repeats 9",
    "drafts/ngram-fits": "decoding.speculation ngram {dense}",
    "neurons/speed": "decoding.neurons speed {dense} {dense.profile}",
    "neurons/speed-q8": "decoding.neurons speed {dense} {dense.profile} --quantize q8_0",
    "neurons/speed-q4": "decoding.neurons speed {dense} {dense.profile} --quantize q4_k",
    "neurons/streamed": "decoding.neurons speed {dense} {dense.profile} --ram 2GB --tokens 8",
    "neurons/quality": f"decoding.neurons quality {{dense}} {{dense.profile}} {_LITERATURE}",
    "neurons/quality-q8": "decoding.neurons quality {dense} {dense.profile} --quantize q8_0 "
    + _LITERATURE,
    **{
        f"serving/{part}": f"serving.workloads {part} {{dense}} {_SCIENCE}"
        for part in ("long", "prefix", "smaller")
    },
    "serving/batch": f"serving.workloads batch {{dense}} {_SCIENCE} --gguf {{dense.gguf}} "
    "--batched-bench {llama-batched-bench}",
    **{
        f"serving/{part}": f"serving.workloads {part} {{small}} {_SCIENCE}"
        for part in ("same", "soak")
    },
    "serving/adapters": "serving.adapters {hybrid.gguf}",
    "serving/adapters-moe": "serving.adapters {moe.q4.gguf}",
    "serving/adapters-peft": "serving.adapters {moe.q4.gguf} --peft",
    "serving/packs": "serving.packs {hybrid.gguf} --repeats 5",
    "serving/packs-draft": "serving.packs {dense} --draft {small} --essays",
    "serving/packs-draft-2.2GB": "serving.packs {dense} --draft {small} --essays --ram 2.2GB "
    "--tokens 24",
    "serving/packs-2.2GB": "serving.packs {dense} --essays --ram 2.2GB --tokens 24",
    "serving/packs-head": "serving.packs {hybrid.gguf} --draft {head.gguf}",
    **{
        f"agent/{part}-{name}": f"serving.agent {part} {{{model}}} {_SCIENCE} {flags}"
        for part, flags in (("turns", "--llama-server {llama-server}"), ("restart", ""))
        for name, model in (("dense", "small.long.gguf"), ("hybrid", "hybrid4.gguf"))
    },
    "serving/drafts": "serving.drafts {small}",
    "training/deepspeed": f"training.speed deepspeed {{small}} {_LITERATURE}",
    **{f"training/{p}": f"training.speed {p} {{dense}} {_LITERATURE}" for p in ("lora", "full")},
    **{
        f"training/{name}": f"training.mixtures prefill {{{name}.gguf}} --ram 3GB"
        for name in ("hybrid", "qwen3")
    },
    "training/moe": f"training.mixtures budget {{moe*4.q4.gguf}} --ram 2GB {_LITERATURE} "
    "--peft {moe*4}",
    "training/learns": "training.learns {moe.q4.gguf} --llama-server {llama-server} --types Q4_K",
    "training/kills": "reliability.kills",
    **{
        f"extremes/{part}": f"training.extremes {part} {{small}} {_SCIENCE}"
        for part in ("long", "gradients", "state", "falls", "ranks")
    },
    "extremes/zeroth": f"training.extremes zeroth {{dense}} {_SCIENCE}",
    "growth/plan": "scaling.growth plan",
    "growth/scale": "scaling.growth scale",
    "architectures": "reliability.architectures",
    "gguf-architectures": "formats.gguf_architectures {llama.source} --library {llama.library}",
    "gguf-export": "formats.gguf_export {llama.source} --library {llama.library}",
    "peaks": "reliability.peaks",
    "busy/resident": "decoding.busy {moe}",
    "busy/streamed": "decoding.busy {small} --ram 200MB --turns 3",
    "templates": "serving.templates {llama.templates}",
    "endurance": "reliability.endurance {small} --ram 200MB",
    "cost-model": "machine.cost_model",
    "read-engines": "machine.read_engines {dense.weights}",
}
_VERDICT = re.compile(r"^ *(met|MISSED):? +(.*)$", re.M)


def command_of(line: str, materials: Materials) -> list[str]:
    program, *words = line.split()
    words = [str(materials[word[1:-1]]) if word.startswith("{") else word for word in words]
    start = [sys.executable, "-m", "offload"] if program == "offload" else module_command(program)
    return [*start, *words]


def log_of(out: Path, name: str) -> Path:
    return out / f"{name.replace('/', '-')}.log"


def run(name: str, out: Path, materials: Materials) -> str | None:
    """Makes one run, and returns why if it did not finish. A missed target counts as finished."""
    log, start = log_of(out, name), time.monotonic()
    try:
        command = command_of(RUNS[name], materials)
    except MissingError as error:
        return str(error)
    except subprocess.CalledProcessError as error:
        return f"making its files failed: {(error.stderr.strip() or '?').splitlines()[-1]}"
    unfinished = log.with_suffix(".unfinished")
    with unfinished.open("w") as output:
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        status = subprocess.run(
            command, cwd=out, env=environment, check=False, **streams
        ).returncode
    text = unfinished.read_text(errors="replace")
    if status and (status != 1 or "Traceback" in text or not _VERDICT.search(text)):
        return f"it ended with status {status}; see {unfinished}"
    unfinished.rename(log)
    print(f"{name}: done in {(time.monotonic() - start) / 60:.1f} min", file=sys.stderr, flush=True)
    return None


def table(out: Path, failures: dict[str, str]) -> str:
    rows = ["| Run | Figure | Verdict |", "|---|---|---|"]
    for name in RUNS:
        if (log := log_of(out, name)).exists():
            verdicts = _VERDICT.findall(log.read_text(errors="replace"))
            rows += [f"| {name} | {figure} | {verdict} |" for verdict, figure in verdicts]
            if not verdicts:
                rows.append(f"| {name} | See {log.name} | no target |")
        else:
            rows.append(f"| {name} | {failures.get(name, '')} | not run |")
    return "\n".join(rows) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, nargs="?", metavar="OUT_DIR")
    parser.add_argument("--llama-cpp", type=Path, help="its source tree, built in build/")
    parser.add_argument("--fortunes", type=Path, default="/usr/share/games/fortunes")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="in this order")
    parser.add_argument("--list", action="store_true", help="print the runs, and make none")
    options = parser.parse_args()
    if unknown := [each for each in options.only if not any(fnmatch(n, each) for n in RUNS)]:
        parser.error(f"no run is named like {unknown[0]!r}; --list shows them")
    names = dict.fromkeys(name for each in options.only for name in RUNS if fnmatch(name, each))
    if options.list:
        print("\n".join(f"{name}: {RUNS[name]}" for name in names))
        return 0
    if not options.out:
        parser.error("give OUT_DIR, or --list")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    llama_cpp = options.llama_cpp.resolve() if options.llama_cpp else None
    materials = Materials(out / "materials", llama_cpp, options.fortunes)
    failures = {}
    for name in names:
        if not log_of(out, name).exists() and (reason := run(name, out, materials)):
            print(f"{name}: {reason}", file=sys.stderr, flush=True)
            failures[name] = reason
        (out / "targets.md").write_text(table(out, failures))
    print(table(out, failures), end="")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
