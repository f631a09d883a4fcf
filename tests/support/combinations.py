"""A seed's combination of features, and the pairs of features that offload refuses."""

import random
from typing import NamedTuple

from support import gguf_models
from support.decoding import FAMILIES, HYBRIDS
from support.mixtures import MIXTURES

_PLAIN = ("gpt2", "opt", "phi3", "olmo2", "gpt_neox", "starcoder2", "mamba")
ARCHITECTURES = sorted({*FAMILIES, *HYBRIDS, *MIXTURES, *_PLAIN})
# Adding one would change what every seed draws.
GGUF_ARCHITECTURES = sorted(gguf_models.FAMILIES.keys() - {"gpt2", "olmoe", "smollm3"})

FLOATS = ("bfloat16", "float16", "float32", "shards", "pickle")
SCALED = ("fp8", "nf4", "int8", "gptq", "gptq reordered", "awq")
GGUFS = ("gguf", "gguf packed")

# A value that is listed twice is drawn twice as often.
_CHOICES = {
    "quantize": [None] * 8 + ["fp12", "q8_0", "q4_k", "nf4"],
    "budget": ["ample", "least", "streaming", "streaming"],
    "device": ["cpu"] * 4 + ["gpu", "gpu at its least", "split", "split, activations in RAM"],
    "dtype": ["float32"] * 5 + ["bfloat16"],
    "draft": [None, None, "ngram", "model"],
    "adapter": [None] * 3 + ["matrices", "matrices", "experts"],
    "batch": ["one", "one", "padded", "batcher"],
    "context": ["short", "chunks", "sheets"],
    "kv_cache": [None] * 5 + ["int8", "inputs", "inputs+int8"],
    "fuse": [True] * 4 + [False],
    "profile": [False] * 9 + [True],
}


class Draw(NamedTuple):
    """Add choices at the end of a list or of this class, and expect old seeds to change."""

    seed: int
    architecture: str
    format: str
    quantize: str | None
    budget: str
    device: str
    dtype: str
    draft: str | None
    adapter: str | None
    batch: str
    context: str
    kv_cache: str | None
    fuse: bool
    profile: bool

    @classmethod
    def of(cls, seed):
        chance = random.Random(seed)
        stored = chance.choice(chance.choice([FLOATS, FLOATS, SCALED, GGUFS]))
        architecture = chance.choice(GGUF_ARCHITECTURES if stored in GGUFS else ARCHITECTURES)
        if architecture == "gpt2" and stored in SCALED:  # the tests cannot pack a Conv1D
            stored = FLOATS[0]
        others = {name: chance.choice(values) for name, values in _CHOICES.items()}
        return cls(seed, architecture, stored, **others)

    @property
    def model_type(self):
        is_gguf = self.format in GGUFS
        return gguf_models.FAMILIES[self.architecture][0] if is_gguf else self.architecture

    @property
    def features(self):
        has = {
            "profile": self.profile,
            "quantize": self.quantize,
            "experts": self.model_type in _WITH_EXPERTS or self.architecture == "gemma4_moe",
            "packed weights": self.format in (*SCALED, "gguf packed"),
            # The tests pack only experts that are stored one by one.
            "reordered GPTQ": self.format == "gptq reordered" and self.model_type not in _STACKED,
            "no divisible block": self.model_type in _WITHOUT_DIVISIBLE_BLOCKS,
            "kv_cache": self.kv_cache,
            "no growing keys": self.model_type in _WITHOUT_GROWING_KEYS
            and self.format not in GGUFS,  # Mistral's has no window
            "kept inputs": "inputs" in (self.kv_cache or ""),
            "no rotary attention": self.model_type in _WITHOUT_ROTARY_ATTENTION,
        }
        return {name for name, is_there in has.items() if is_there}

    @property
    def unsupported(self):
        features = self.features
        return [pair for pair in UNSUPPORTED if features.issuperset(pair)]


_WITH_EXPERTS = {*MIXTURES, "granitemoehybrid"}
_STACKED = {"aria_text"}
_WITHOUT_GROWING_KEYS = {"mamba", "falcon_h1", "mistral"}
_WITHOUT_ROTARY_ATTENTION = {"gpt2", "opt", "gpt_neox", "phi3", "qwen3_5_moe_text", *HYBRIDS}
_WITHOUT_DIVISIBLE_BLOCKS = {"gpt_neox", "opt", "mamba"}

# Each pair, with the words by which its refusal must name the two.
UNSUPPORTED = {
    ("profile", "experts"): ("neuron profile", "mixture of experts"),
    ("profile", "no divisible block"): ("neuron profile", "feed-forward block"),
    ("reordered GPTQ", "experts"): ("desc_act", "experts"),
    ("kv_cache", "no growing keys"): ("kv_cache", "layers that keep every token"),
    ("kept inputs", "no rotary attention"): ("kv_cache='inputs'", "rotary positions"),
}
