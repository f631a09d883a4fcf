"""The cases of `growth.py scale`. Each runs in a child, at its usual size and ten times it.

Work is counted in tensors for opening a model, and in multiplications for running it.
"""

import gc
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import offload
from offload.chat.detokenizing import Detokenizer
from offload.chat.readers.base import Reader
from offload.chat.readers.harmony import HarmonyReader
from offload.chat.template import ChatTemplate
from offload.decoding.speculation.drafter import TreeRequest
from offload.decoding.speculation.ngrams import NgramDrafter
from offload.decoding.speculation.tree import Node, Odds
from offload.hybrid.planning.speculation import PassTimes, Sizer
from offload.machine.system import peak_process_bytes, process_bytes, trim_heap

REPEATS = 3
SLACK = 1.3  # for noise, and for the processor's caches, which hold less of the larger case
LEAST_BYTES = 4e6  # less than this is lost among the allocators' own steps
WIDTH, HEADS, VOCABULARY, EXPERT_WIDTH, TOP_K = 128, 4, 512, 64, 8
SHORT_PROMPT, SHORT_ANSWER = 16, 32


class Meter:
    """Records the time and the peak memory of each phase of a case."""

    def __init__(self) -> None:
        self.phases: dict[str, dict[str, float]] = {}

    @contextmanager
    def __call__(self, name: str, work: float, data: float) -> Iterator[None]:
        """Measures the block as a phase. Its time may grow as `work`, and its memory as `data`."""
        gc.collect()
        trim_heap()
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
        held, start, cpu_start = process_bytes(), time.perf_counter(), time.process_time()
        yield
        self.phases[name] = {
            "seconds": time.perf_counter() - start,
            "cpu_seconds": time.process_time() - cpu_start,
            "peak_bytes": max(0, peak_process_bytes() - held),
            "work": work,
            "data": data,
        }


class Shape(NamedTuple):
    layers: int = 4
    experts: int = 0

    def write(self, folder: Path) -> None:
        sizes = {
            "vocab_size": VOCABULARY,
            "hidden_size": WIDTH,
            "intermediate_size": TOP_K * EXPERT_WIDTH,
            "num_hidden_layers": self.layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": HEADS,
            "max_position_embeddings": 32768,
        }
        mixture = {
            "num_experts": self.experts,
            "num_experts_per_tok": TOP_K,
            "moe_intermediate_size": EXPERT_WIDTH,
        }
        config = transformers.LlamaConfig(**sizes)
        if self.experts:
            config = transformers.Qwen3MoeConfig(**sizes, **mixture)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.get_input_embeddings().weight.data *= 50  # or all tokens choose the same experts
        model.save_pretrained(folder)

    def work(self, tokens: int, past: int = 0) -> float:
        by_weights = WIDTH * (4 * WIDTH + 3 * TOP_K * EXPERT_WIDTH + self.experts)
        by_attention = 2 * WIDTH * (past + tokens / 2)
        return tokens * self.layers * (by_weights + by_attention)


@contextmanager
def written(shape: Shape) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        forked(shape.write, Path(folder))
        yield Path(folder)


def forked(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def token_ids(length: int, seed: int = 0) -> torch.Tensor:
    return torch.randint(3, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(seed))


def generate(model: Any, prompt: torch.Tensor, count: int) -> None:
    """Samples `count` tokens, since a random model's likeliest tokens soon repeat."""
    torch.manual_seed(0)
    model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=True, top_k=0)


def open_and_answer(meter: Meter, shape: Shape, size: int) -> None:
    """Measures planning, loading and decoding, with memory for about half of the weights."""
    with written(shape) as folder:
        offload.plan(folder, gpu=0)  # a larger model has room for a larger probe
        with meter("plan", size, size):
            plan = offload.plan(folder, gpu=0)
        with meter("load", size, size):
            model = offload.load(
                folder, gpu=0, ram=plan.least_budget_bytes + plan.weight_bytes // 2
            )
        with meter("first tokens", size, size):  # the second one records the fused step
            generate(model, token_ids(SHORT_PROMPT), 2)
        with meter("decoding", shape.work(SHORT_ANSWER), size):
            generate(model, token_ids(1), SHORT_ANSWER)
        offload.close(model)


def layers(meter: Meter, count: int) -> None:
    open_and_answer(meter, Shape(layers=count), count)


def experts(meter: Meter, count: int) -> None:
    open_and_answer(meter, Shape(layers=8, experts=count), count)


def tokens(meter: Meter, count: int) -> None:
    shape = Shape()
    with written(shape) as folder:
        model = offload.load(folder, gpu=0)
        generate(model, token_ids(SHORT_PROMPT), 2)
        with meter("prompt", shape.work(count), count):
            generate(model, token_ids(count), 1)
        with meter("decoding", shape.work(count), count):
            generate(model, token_ids(1), count)
        offload.close(model)


def steps(meter: Meter, count: int) -> None:
    with written(Shape()) as folder:
        model = offload.load(folder, gpu=0, train=True)
        optimizer = offload.AdamW(model, lr=1e-4)

        def train(count: int) -> None:
            for step in range(count):
                ids = token_ids(SHORT_ANSWER, step)
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        train(2)  # the first update makes the moments
        with meter("training", count, 1):
            train(count)
        offload.close(model)


def byte_tokenizer() -> transformers.PreTrainedTokenizerFast:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_bytes = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    by_bytes.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_bytes.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=by_bytes)


def detokenizing(meter: Meter, count: int) -> None:
    tokenizer = byte_tokenizer()
    texts = {"prose": "It's a naïve café. ", "blanks": " ", "newlines": "\n", "kanji": "日本語"}
    runs = {name: tokenizer.encode(text) for name, text in texts.items()}
    runs["broken bytes"] = runs["kanji"][:1]
    for name, run in runs.items():
        ids, streamer = (run * count)[:count], Detokenizer(tokenizer, len)
        with meter(name, count, count):
            for token in ids:
                streamer.add([token])
            streamer.end()


def drafts(meter: Meter, count: int) -> None:
    """Each draft token looks through the text once, as attention does."""
    words = random.Random(0).choices(range(1000), [1 / (1 + n) for n in range(1000)], k=count)
    brief = TreeRequest(Odds(), Sizer(PassTimes(lambda _: 1.0)), 8, False, 0)
    for name, text in (("prose", words), ("one token", [7] * count)):
        drafter = NgramDrafter()
        with meter(name, count, count):
            drafter.begin(text)
            for token in text[:256]:
                drafter.append(token)
                drafter.grow(Node(token), brief)


def markup(meter: Meter, count: int) -> None:
    call = '{"name": "write", "arguments": {"text": "'
    to_tool = '<|channel|>commentary to=functions.write<|message|>{"text": "'
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    tools = [{"type": "function", "function": {"name": "write"}}]
    prompt = ChatTemplate(tokenizer, []).chat_prompt([{"role": "user", "content": "Hi"}], tools)
    derived, harmony = prompt.new_reader, partial(HarmonyReader, {})
    tagged = "<tool_call><function=write><parameter=text>"
    replies: dict[str, tuple[Callable[[], Reader], str, str, str]] = {
        "reasoning": (derived, "<think>", "word ", "</think>Done."),
        "blanks": (derived, "Well", " \n \n ", "done."),
        "tool call": (derived, f"<tool_call>{call}", "word} ", '"}}</tool_call>'),
        "tagged call": (derived, tagged, "<b>word ", "</parameter></function></tool_call>"),
        "harmony's answer": (harmony, "<|channel|>final<|message|>", "word ", "<|return|>"),
        "harmony's call": (harmony, to_tool, "word ", '"}<|call|>'),
        "no harmony": (harmony, "", "word ", ""),
    }
    for name, (new_reader, first, middle, last) in replies.items():
        reader = new_reader()
        with meter(name, count, count):
            for piece in (first, *[middle] * count, last):
                reader.feed(piece)
            reader.finish(is_whole=True)


Case = Callable[[Meter, int], None]
USUAL: dict[Case, int] = {
    layers: 24,
    experts: 64,
    tokens: 512,
    steps: 20,
    detokenizing: 1000,
    drafts: 4000,
    markup: 4000,
}


def measure(case: Case, size: int) -> dict[str, dict[str, float]]:
    meter = Meter()
    case(meter, size)
    return meter.phases


def medians(runs: list[dict[str, dict[str, float]]]) -> dict[str, dict[str, float]]:
    return {
        phase: {name: statistics.median(run[phase][name] for run in runs) for name in figures}
        for phase, figures in runs[0].items()
    }


def compare_all(prefix: str) -> Iterator[dict[str, Any]]:
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    gc.freeze()
    for case, usual in USUAL.items():
        if case.__name__.startswith(prefix):
            measure(case, usual // 4)  # imports and probes would hide the usual size's own cost
            runs = [forked(measure, case, size) for size in REPEATS * (usual, 10 * usual)]
            one, ten = medians(runs[::2]), medians(runs[1::2])
            for phase in one:
                yield compare(f"{usual} {case.__name__}: {phase}", one[phase], ten[phase])


def compare(name: str, one: dict[str, float], ten: dict[str, float]) -> dict[str, Any]:
    time_ratio, work_ratio, data_ratio = (ten[e] / one[e] for e in ("cpu_seconds", "work", "data"))
    memory_ratio = max(LEAST_BYTES, ten["peak_bytes"]) / max(LEAST_BYTES, one["peak_bytes"])
    return {
        "name": name,
        "usual": one,
        "tenfold": ten,
        "time_ratio": time_ratio,
        "work_ratio": work_ratio,
        "memory_ratio": memory_ratio,
        "data_ratio": data_ratio,
        "is_met": time_ratio <= SLACK * work_ratio and memory_ratio <= SLACK * data_ratio,
    }
