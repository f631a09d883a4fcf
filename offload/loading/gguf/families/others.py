"""The remaining families."""

from offload.loading.gguf.families.changes import NORMS_PLUS_ONE, ROTARY_PAIRS
from offload.loading.gguf.families.family import Change, Family


def _converted(*configs: str, changes: tuple[Change, ...] = ()) -> Family:
    return Family(None, changes=changes, configs=configs)


FAMILIES = {
    # Of these, only what the converter changes is known, so the user must name a config.
    "arcee": _converted("arcee", changes=ROTARY_PAIRS),
    "chatglm": _converted("glm"),
    "cohere2": _converted("cohere2"),
    "cohere2moe": _converted("cohere2_moe"),
    "command-r": _converted("cohere"),
    "dots1": _converted("dots1"),
    "ernie4_5": _converted("ernie4_5"),
    "exaone4": _converted("exaone4"),
    "exaone-moe": _converted("exaone_moe"),
    "gpt2": _converted("gpt2"),
    "granite_swa": _converted("granite_swa", changes=ROTARY_PAIRS),
    "hunyuan-dense": _converted("hunyuan_v1_dense"),
    "hunyuan-moe": _converted("hunyuan_v1_moe"),
    "jais2": _converted("jais2"),
    "lfm2": _converted("lfm2"),
    "mellum": _converted("mellum"),
    "minicpm3": _converted("minicpm3"),
    "nemotron": _converted("nemotron", changes=NORMS_PLUS_ONE),
    "olmo": _converted("olmo", changes=ROTARY_PAIRS),
    "olmo2": _converted("olmo2", "olmo3"),
    "olmoe": _converted("olmoe"),
    "phi2": _converted("phi"),
    "seed_oss": _converted("seed_oss"),
    "smollm3": _converted("smollm3", changes=ROTARY_PAIRS),
    "stablelm": _converted("stablelm"),
    "starcoder": _converted("gpt_bigcode"),
    "starcoder2": _converted("starcoder2"),
}
