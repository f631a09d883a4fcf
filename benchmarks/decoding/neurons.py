"""Measures what skipping neurons saves and costs. Each part needs `offload calibrate` first.

    python -m benchmarks.decoding.neurons speed MODEL PROFILE [--quantize q8_0] [--ram 2GB]
    python -m benchmarks.decoding.neurons quality MODEL PROFILE --text FILE [--quantize q8_0]

FILE is a text that calibration never saw.
"""

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import Any

import torch

import offload
from benchmarks.common.answers import PROSE
from benchmarks.common.targets import target
from offload.decoding.perplexity import cut_into_chunks

_TOKENS, _CHUNK = 48, 512


def load_each(options: Any) -> dict[float, Any]:
    """Returns the model at each sparsity. At 0 it has no profile."""
    common = {"gpu": 0, "ram": options.ram, "quantize": options.quantize, "draft": "none"}
    sparse = {each: {"profile": options.profile, "sparsity": each} for each in options.levels}
    return {
        level: offload.load(options.model, **common, **own)
        for level, own in ({0: {}} | sparse).items()
    }


class Clock:
    """A streamer that notes when the prompt and each token come."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def speed(options: Any) -> None:
    """Times the models by turns, and gives the median of each turn's ratio."""
    tokenizer, models = offload.load_tokenizer(options.model), load_each(options)
    chat = [{"role": "user", "content": PROSE}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = ids["input_ids"].repeat(options.batch, 1)
    lengths = {"max_new_tokens": options.tokens, "min_new_tokens": options.tokens}
    decoding, prompts = ({level: list[float]() for level in models} for _ in range(2))
    for turn in range(options.repeats + 1):
        for level, model in models.items():
            model.generate(ids, do_sample=False, streamer=(clock := Clock()), **lengths)
            if turn:  # The first one records the fused step.
                start, first, *_, last = clock.times
                decoding[level].append((options.tokens - 1) / (last - first))
                prompts[level].append(first - start)
    for level, model in models.items():
        rate, prompt = (statistics.median(each[level]) for each in (decoding, prompts))
        print(
            f"sparsity {level}: {rate:.3g} tokens/s, and {prompt:.3g} s for {ids.shape[1]} tokens"
        )
        if level:
            ratios = [
                ours / dense for ours, dense in zip(decoding[level], decoding[0], strict=True)
            ]
            print(f"  {offload.stats(model).neurons}; turns {min(ratios):.2f} to {max(ratios):.2f}")
            target("  against dense", statistics.median(ratios), 0.97 if options.ram else 1.2)


@torch.inference_mode()
def quality(options: Any) -> None:
    """Scores each token by a real decoding step. The dense model takes each chunk at once."""
    tokenizer, dense = offload.load_tokenizer(options.model), math.nan
    chunks = cut_into_chunks(tokenizer, options.text.read_text(), _CHUNK, options.chunks)
    for level, model in load_each(options).items():
        losses = []
        for chunk in (torch.as_tensor(each).long() for each in chunks):
            cache, step = None, 1 if level else _CHUNK
            for given, wanted in zip(chunk[:-1].split(step), chunk[1:].split(step), strict=True):
                out = model(given[None], past_key_values=cache, use_cache=True)
                logits, cache = out.logits[0].float(), out.past_key_values
                losses.append(torch.nn.functional.cross_entropy(logits, wanted, reduction="none"))
        found = math.exp(torch.cat(losses).mean())
        print(f"sparsity {level}: perplexity {found:.3f}; {offload.stats(model).neurons}")
        if level:
            target("  more, in percent", 100 * (found / dense - 1), -100, 3)
        else:
            dense = found
        offload.close(model)


def main() -> None:
    parts = {part.__name__: part for part in (speed, quality)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("model")
    parser.add_argument("profile", type=Path)
    parser.add_argument("--levels", type=float, nargs="+", default=[0.4, 0.5, 0.7])
    parser.add_argument("--quantize")
    parser.add_argument("--ram", help="the budget of each model; by default they fit")
    parser.add_argument("--tokens", type=int, default=_TOKENS)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--chunks", type=int, default=4, help="chunks of 512 tokens to score")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
