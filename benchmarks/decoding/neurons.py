"""Measures what skipping neurons saves and costs. Each part needs `offload calibrate` first.

    python -m benchmarks.decoding.neurons relu google-t5/t5-small PROFILE
    python -m benchmarks.decoding.neurons speed MODEL PROFILE --free 2.2GB
    python -m benchmarks.decoding.neurons quality MODEL PROFILE --text FILE --ram 1.45GB

MODEL is a folder, and FILE a text that calibration never saw.
"""

import argparse
import math
from pathlib import Path
from typing import Any

from benchmarks.common.answers import PROSE, encode, race, with_offload
from benchmarks.common.targets import target
from offload.base.folders import cache_folder
from offload.base.sizes import parse_size

SENTENCES = [
    "The train to the coast leaves at nine, but we should be at the station much earlier.",
    "My grandmother grew tomatoes on her balcony and gave most of them to the neighbours.",
    "If the price of oil keeps rising, the government will have to change its plans.",
    "Nobody had told the new teacher that the school was closed on Wednesday afternoons.",
    "The committee will publish its report on the safety of the bridges next spring.",
    "Please switch off the lights and lock the door when you leave the office.",
    "She has been learning the piano for three years and now plays in a small orchestra.",
    "The doctor said that he should drink more water and go for a walk every day.",
]


def relu(options: Any) -> None:
    import offload

    tokenizer = offload.load_tokenizer(options.model)
    texts = [f"translate English to {to}: {s}" for to in ("German", "French") for s in SENTENCES]

    def translate(**keywords: Any) -> tuple[float, float]:
        """Returns the ratio of dense to used bytes, and the share of unchanged greedy tokens.

        Each step follows the dense text, so one changed token counts once.
        """
        model = offload.load(options.model, gpu=0, profile=options.profile, **keywords)
        same = []
        for ids, wanted in zip(sources, dense, strict=True):
            given = {"output_logits": True, "return_dict_in_generate": True}
            given["prefix_allowed_tokens_fn"] = lambda _, text, own=wanted: [own[len(text)]]
            logits = model.generate(ids, max_new_tokens=len(wanted) - 1, **given).logits
            same += [int(e.argmax()) == token for e, token in zip(logits, wanted[1:], strict=True)]
        found = offload.stats(model).parts.neurons
        print(f"{keywords or 'lossless'}: {found}; {len(same)} tokens")
        return found.dense_bytes / found.used_bytes, sum(same) / len(same)

    sources = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    plain = offload.load(options.model, gpu=0)
    dense = [plain.generate(ids, max_new_tokens=64)[0].tolist() for ids in sources]
    sparse = [({"sparsity": level}, 3, 0.98) for level in options.levels or [0.8]]
    for keywords, least_saving, least_same in [({}, 1.7, 1), *sparse]:
        fewer, same = translate(**keywords)
        target("fewer feed-forward bytes", fewer, least_saving)
        target("greedy tokens unchanged, in percent", 100 * same, 100 * least_same)


def settings_of(options: Any) -> dict[str, dict[str, Any]]:
    levels = options.levels or [0.6, 0.7, 0.8]
    sparse = {f"sparsity {e}": {"profile": options.profile, "sparsity": e} for e in levels}
    return {"dense": {}, **sparse, "q8_0": {"quantize": "q8_0"}}


def speed(options: Any) -> None:
    model, prompts = options.model, encode(options.model, [PROSE])
    engines = {
        n: (with_offload, model, prompts, 48, 10, e) for n, e in settings_of(options).items()
    }
    files = [*Path(model).glob("*.safetensors"), options.profile]
    files += cache_folder().glob("*/*.safetensors")
    medians = race(engines, parse_size(options.free, "--free"), files, options.repeats)
    for name, (rate,) in medians.items():
        label, ratio = f"{name} / dense ({rate:.3g} tokens/s)", rate / medians["dense"][0]
        if name.startswith("sparsity"):
            target(label, ratio, 1.15)
        else:
            print(f"{label}: {ratio:.2f}")


def quality(options: Any) -> None:
    import offload
    from offload.decoding.perplexity import cut_into_chunks, measure_perplexity
    from offload.engine.runtime import runtime_of

    tokenizer = offload.load_tokenizer(options.model)
    dense = math.nan
    chunks = cut_into_chunks(tokenizer, options.text.read_text(), 512, options.chunks)
    for name, keywords in settings_of(options).items():
        model = offload.load(options.model, gpu=0, ram=options.ram, **keywords)
        if neurons := runtime_of(model).parts.neurons:
            neurons.masks_prompts = True
        found = measure_perplexity(model, chunks, id).perplexity
        offload.close(model)
        dense = dense if keywords else found
        target(
            f"{name}: perplexity {found:.3f}, more in percent", 100 * (found / dense - 1), -100, 5
        )


def main() -> None:
    parts = {part.__name__: part for part in (relu, speed, quality)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("model")
    parser.add_argument("profile", type=Path)
    parser.add_argument("--levels", type=float, nargs="+")
    parser.add_argument("--free", default="2.2GB")
    parser.add_argument("--ram", help="for quality: cold neurons may be read with their neighbours")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--chunks", type=int, default=3, help="chunks of 512 tokens to score")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
