"""Measures long contexts, prefix reuse, batches and the server.

python -m benchmarks.serving.workloads long MODEL --text FILE
python -m benchmarks.serving.workloads prefix MODEL --text FILE
python -m benchmarks.serving.workloads batch MODEL --text FILE --batched-bench PATH --gguf FILE
python -m benchmarks.serving.workloads same MODEL --text FILE
python -m benchmarks.serving.workloads smaller MODEL --text FILE
python -m benchmarks.serving.workloads soak MODEL --text FILE
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import openai
import psutil
import torch
import transformers

import offload
from benchmarks.common.targets import target
from offload.benchmarking.equal_memory import holding_most, leaving_free
from offload.config import Options
from offload.loading.inspection import inspect_model

BUDGET, FREE = 2 * 10**9, 22 * 10**8
LONG, PREFIX = 8000, 2000
ROWS, PROMPT, ANSWER = 32, 32, 32
REQUESTS, CLIENTS, DISTINCT = 500, 32, 40
GREEDY = ("--gpu", 0, "--temperature", 0, "--json")


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "offload", *map(str, arguments)]


def run(*arguments: object, stdin: str = "") -> dict[str, Any]:
    words = command("run", *arguments, *GREEDY)
    done = subprocess.run(words, input=stdin, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def passages(options: Any, count: int, length: int) -> list[str]:
    ids = options.tokenizer(options.text.read_text(), verbose=False)["input_ids"]
    return [options.tokenizer.decode(ids[n * length : (n + 1) * length]) for n in range(count)]


def run_rows(options: Any, count: int, *flags: object) -> tuple[dict[str, Any], list[str]]:
    """Answers `count` prompts at full length, and returns the run's figures and the texts."""
    bias = {str(options.tokenizer.eos_token_id): -100}
    rows = [{"prompt": each, "logit_bias": bias} for each in passages(options, count, PROMPT)]
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text("\n".join(map(json.dumps, rows)))
        files = "--prompts", source, "--output", output
        figures = run(options.model, *files, "--raw", "-n", ANSWER, *flags)
        return figures, [json.loads(each)["text"] for each in output.read_bytes().splitlines()]


@contextmanager
def serving(options: Any, *flags: object) -> Iterator[tuple[openai.OpenAI, str, psutil.Process]]:
    words = command("serve", options.model, "--port", 0, *GREEDY, *flags)
    with subprocess.Popen(words, stdout=subprocess.PIPE) as server:
        try:
            ready = json.loads(server.stdout.readline())
            own = httpx.Client(trust_env=False)
            client = openai.OpenAI(
                base_url=ready["url"], api_key="-", max_retries=0, http_client=own
            )
            yield client, ready["model"], psutil.Process(server.pid)
        finally:
            server.terminate()


def long(options: Any) -> None:
    [prompt] = passages(options, 1, LONG)
    names = "prompt_tokens", "prefill_tokens_per_second", "tokens_per_second", "peak_rss_bytes"
    runs = []
    for flags in (("--ram", BUDGET), ()):
        own = run(options.model, "--raw", "-n", 16, "--dtype", "float32", *flags, stdin=prompt)
        runs.append(own)
        figures = {name: own[name] for name in names}
        print(flags, figures, "written", own["stats"]["bytes_written"], flush=True)
    target("peak RSS / budget", runs[0]["peak_rss_bytes"] / BUDGET, 0, 1)
    target("the same tokens", runs[0]["token_ids"] == runs[1]["token_ids"], 1)


def prefix(options: Any) -> None:
    [shared] = passages(options, 1, PREFIX)
    seconds = []
    with serving(options, "--ram", BUDGET) as (client, name, _):
        for question in ("Sum that up.", "Which line is the best?", "Who is quoted most?"):
            messages = [{"role": "user", "content": f"{shared}\n\n{question}"}]
            start = time.perf_counter()
            usage = client.chat.completions.create(
                model=name, messages=messages, max_tokens=1
            ).usage
            seconds.append(time.perf_counter() - start)
            cached = usage.prompt_tokens_details.cached_tokens
            print(f"{usage.prompt_tokens} tokens, {cached} cached: {seconds[-1]:.2f} s", flush=True)
    target("first token, first request / second", seconds[0] / seconds[1], 5)


def batch(options: Any) -> None:
    rates: dict[str, list[tuple[float, float]]] = {"one": [], "many": [], "llama.cpp": []}
    cold = [
        *(each.path for each in inspect_model(options.model, Options()).checkpoint.local_files),
        options.gguf,
    ]
    with holding_most([FREE]):
        for name, own in options.repeat * [*rates.items()]:
            with leaving_free(FREE, cold):
                own.append(peer(options) if name == "llama.cpp" else ours(options, name))
            print(name, "tokens/s in decoding, and with the prompts' time:", own[-1], flush=True)
    one, many, theirs = (statistics.median(e[0] for e in each) for each in rates.values())
    target(f"{ROWS} prompts / one", many / one, 16)
    target("offload / llama.cpp", many / theirs, 1.3)


def ours(options: Any, name: str) -> tuple[float, float]:
    own, _ = run_rows(options, 1 if name == "one" else ROWS)
    return own["decode_tokens"] / own["decode_seconds"], own["answer_tokens"] / own["seconds"]


def peer(options: Any) -> tuple[float, float]:
    sizes = "-npp", PROMPT, "-ntg", ANSWER, "-npl", ROWS, "-c", ROWS * (PROMPT + ANSWER), "-kvu"
    words = [options.batched_bench, "-m", options.gguf, *sizes, "--output-format", "jsonl"]
    words += ["-t", psutil.cpu_count(), *options.peer_flags]
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, check=True)
    row = json.loads(next(each for each in done.stdout.splitlines() if each.startswith("{")))
    return row["speed_tg"], ROWS * ANSWER / row["t"]


def same(options: Any) -> None:
    flags = ("--dtype", "float32", "--batch-size")
    (many, together), (one, alone) = (run_rows(options, ROWS, *flags, size) for size in (ROWS, 1))
    print("tokens/s", *(each["decode_tokens"] / each["decode_seconds"] for each in (many, one)))
    target("rows with the same text", sum(map(str.__eq__, together, alone)), ROWS)


def smaller(options: Any) -> None:
    """Scores the second half of 1,024 tokens under each KV cache mode."""
    ids = options.tokenizer(*passages(options, 1, 1024), return_tensors="pt").input_ids
    first = None
    for name in (None, "int8", "inputs", "inputs+int8"):
        model = offload.load(options.model, gpu=0, dtype="float32", kv_cache=name)
        with torch.no_grad():
            output = model(ids[:, :-1], use_cache=True, logits_to_keep=512)
            cache = {key: value for key, value in output.items() if key != "logits"}
            start = time.perf_counter()
            for _ in range(2):
                model(ids[:, -1:], **cache)
            rate = 2 / (time.perf_counter() - start)
        logprobs = output.logits[0].log_softmax(-1)
        first = logprobs if first is None else first
        perplexity = torch.nn.functional.nll_loss(logprobs, ids[0, -512:]).exp()
        divergence = (first.exp() * (first - logprobs)).sum(-1).mean()
        agreeing = (first.argmax(-1) == logprobs.argmax(-1)).float().mean()
        print(
            f"{name}: {perplexity=:.4f} {divergence=:.2e} {agreeing=:.4f} {rate=:.3g}", flush=True
        )
        offload.close(model)


def soak(options: Any) -> None:
    """Loads the server with many clients. Each reply must be the one its prompt gets alone."""
    prompts, rng = passages(options, DISTINCT, 24), random.Random(0)
    plan = [(rng.randrange(DISTINCT), number % 5 == 0) for number in range(REQUESTS)]
    bias = {str(options.tokenizer.eos_token_id): -100}
    sizes = []
    with serving(options, "--dtype", "float32") as (client, name, server):

        def ask(which: int, hangs_up: bool = False) -> str:
            messages = [{"role": "user", "content": prompts[which]}]
            text = ""
            settings = {"max_tokens": 1000 if hangs_up else 12, "logit_bias": bias, "stream": True}
            with client.chat.completions.create(
                model=name, messages=messages, **settings
            ) as stream:
                for count, chunk in enumerate(stream):
                    text += chunk.choices[0].delta.content or ""
                    if hangs_up and count == 2:
                        break
            sizes.append(server.memory_info().rss)
            return text

        alone = [*map(ask, range(DISTINCT))]
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            texts = [*pool.map(ask, *zip(*plan, strict=True))]
    pairs = zip(plan, texts, strict=True)
    wrong = sum(
        not alone[n].startswith(text) if cut else alone[n] != text for (n, cut), text in pairs
    )
    fifths = [max(sizes[DISTINCT:][n : n + 100]) for n in range(0, REQUESTS, 100)]
    print(f"{time.perf_counter() - start:.0f} s; the most RSS in each hundred: {fifths}")
    target("replies", len(texts), REQUESTS)
    target("mixed-up replies", wrong, 0, 0)
    target("RSS in the last hundred / the first", fifths[-1] / fifths[0], 0, 1.01)


def main() -> None:
    settings = {each.__name__: each for each in (long, prefix, batch, same, smaller, soak)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("setting", choices=settings)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True, help="a .txt of 8,000 tokens or more")
    parser.add_argument("--batched-bench", help="for `batch`: llama.cpp's llama-batched-bench")
    parser.add_argument("--gguf", type=Path, help="for `batch`: the same model")
    parser.add_argument("--peer-flags", type=str.split, default=[], help="more for llama.cpp")
    parser.add_argument("--repeat", type=int, default=3, help="for `batch`")
    options = parser.parse_args()
    options.tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    settings[options.setting](options)


if __name__ == "__main__":
    main()
