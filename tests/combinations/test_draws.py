"""Features together: each seed draws a combination, which must answer as transformers does, within
its budgets, or else be refused by name. To run one again:

    pytest -m "" "tests/combinations/test_draws.py::test_a_draw[17]"

OFFLOAD_TESTS_DRAWS=1000:1500 gives other seeds to the slow tests.
"""

import itertools
import os
from contextlib import nullcontext

import pytest
import torch
from support.batches import Recorder, finish, tokens
from support.checkpoint_formats import take_values, write_checkpoint
from support.combinations import UNSUPPORTED, Draw
from support.drafts import price_passes
from support.profiles import write_profile
from support.tiny import write_tiny
from support.training import with_lora
from support.vram import vram_within

import offload
from offload import api
from offload.activations.budget import ActivationBudget
from offload.activations.context import chunkable_length
from offload.config import Options
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.request import Request
from offload.loading.inspection import inspect_model
from offload.loading.planning import plan_load

QUICK = (0, 1, 2, 20, 132)
SEEDS = range(*map(int, os.environ.get("OFFLOAD_TESTS_DRAWS", "0:200").split(":")))
STEPS, CHUNK = 8, 7


@pytest.mark.parametrize(
    "seed",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in SEEDS],
)
def test_a_draw(seed, request):
    check(Draw.of(seed), request)


@pytest.mark.slow
@pytest.mark.parametrize("pair", UNSUPPORTED, ids=" with ".join)
def test_each_unsupported_pair_by_itself(pair, request):
    draws = map(Draw.of, itertools.count())
    check(next(each for each in draws if each.unsupported == [pair]), request)


def check(draw, request):
    print(draw)
    fixture, keeps_inputs = request.getfixturevalue, "kept inputs" in draw.features
    folder = fixture("tmp_path")
    path, reference = write_checkpoint(folder, draw.architecture, draw.format, keeps_inputs)
    options = {"quantize": draw.quantize, "kv_cache": draw.kv_cache, "fuse": draw.fuse}
    options |= {"dtype": getattr(torch, draw.dtype)}
    if draw.unsupported:
        return require_refusal(
            draw, path, options | {"profile": draw.profile and fixture("profile")}
        )

    if draw.profile:
        options["profile"] = write_profile(path, folder / "neurons.profile")
    if draw.quantize:
        take_values(reference, path, quantize=draw.quantize)
    if draw.draft:
        price_passes(fixture("monkeypatch"))
        options["draft"] = write_draft(draw, path, reference, fixture)
    if draw.adapter:
        reference = add_adapter(reference, draw.adapter)
        reference.save_pretrained(options.setdefault("adapter", folder / "adapter"))
    prompts = prompts_of(draw)
    scripts, expected = answers_of(reference, prompts, draw)

    gpu = squeeze(draw, fixture)
    options |= budgets_of(draw, path, options)
    run = run_batcher if draw.batch == "batcher" else run_generate
    while True:
        try:
            with vram_within(gpu, options["gpu"]) if gpu else nullcontext():
                model, logits = run(path, options, prompts, scripts)
            break
        except offload.BudgetError as error:
            tier = "gpu" if "VRAM" in str(error) else "ram"
            # The least budgets hold one sequence, in chunks that offload chooses.
            is_promised = draw.batch == "one" and draw.context == "short"
            if is_promised or error.least_bytes <= options[tier]:
                raise
            options[tier] = error.least_bytes
    stats = offload.stats(model)
    assert stats.peak_bytes <= stats.budget_bytes <= options["ram"]
    assert stats.gpu_peak_bytes <= stats.gpu_budget_bytes <= options["gpu"]
    errors = (logits - expected).abs().amax(-1) / expected.abs().max()
    if draw.dtype == "float32" and "int8" not in (draw.kv_cache or ""):
        assert errors.max() < 1e-4
    else:  # rounding may turn a router's choice for a token
        assert errors.median(-1).values.max() < max(0.05, 2 * rounding_error(reference, prompts[0]))


def rounding_error(reference, prompt):
    """Of transformers itself, in bfloat16."""
    exact = reference(torch.tensor([prompt])).logits
    rounded = reference.bfloat16()(torch.tensor([prompt])).logits
    return ((rounded - exact).abs().amax(-1) / exact.abs().max()).median()


def require_refusal(draw, path, options):
    options["profile"] = options["profile"] or None
    with pytest.raises(offload.OffloadError) as refusal:
        offload.load(path, **options)
    message = str(refusal.value)
    assert any(all(w in message for w in UNSUPPORTED[pair]) for pair in draw.unsupported), message


def write_draft(draw, path, reference, fixture):
    """The model drafts for itself where it can, so that guesses are right."""
    if draw.draft == "ngram":
        return "ngram"
    if chunkable_length(reference):
        return path
    write_tiny(folder := fixture("tmp_path") / "draft", vocab_size=reference.config.vocab_size)
    return folder


def add_adapter(reference, kind):
    stacks = {name.rpartition(".")[2] for name, p in reference.named_parameters() if p.ndim == 3}
    stacks &= {"gate_up_proj", "up_proj", "down_proj"}
    matrices = {
        name
        for name, module in reference.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        and not name.endswith(("lm_head", "gate", "router", "out_proj", "dt_proj"))
    }
    if stacks:  # when it loads these names, PEFT takes them for the experts'
        matrices = {n for n in matrices if not n.endswith(("gate_proj", "up_proj", "down_proj"))}
    targets = {"target_modules": sorted(matrices)}
    if kind == "experts" and stacks:
        targets["target_parameters"] = sorted(stacks)
    return with_lora(reference, init_lora_weights=False, **targets).eval()


def prompts_of(draw):
    lengths = [6, 3, 5] if draw.context == "short" else [37, 11, 30]
    return [tokens(length, seed) for seed, length in enumerate(lengths)][
        : 1 if draw.batch == "one" else None
    ]


def generate(model, prompts, allowed):
    """The new tokens and their logits, each by sequence and step."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(each)) + each for each in prompts])
    output = model.generate(
        input_ids=ids,
        attention_mask=(ids != 0).long(),
        max_new_tokens=STEPS,
        do_sample=False,
        pad_token_id=0,
        eos_token_id=2,
        prefix_allowed_tokens_fn=lambda row, text: allowed(row, len(text) - width),
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[:, width:].tolist(), torch.stack(output.logits, 1).float().cpu()


def answers_of(reference, prompts, draw):
    """Greedy, or for n-grams a copy of the prompt. offload is made to take the same tokens."""

    def answer(own):
        def allowed(row, step):
            return [own[row][step % 3]] if draw.draft == "ngram" else [*range(4, 194)]

        return generate(reference, own, allowed)

    if draw.batch != "batcher":
        return answer(prompts)
    scripts, logits = zip(*(answer([each]) for each in prompts), strict=True)
    return [each[0] for each in scripts], torch.cat(logits)


def squeeze(draw, fixture):
    """A tiny model fits in the slack of any budget, so this overrules them. Gives the GPU."""
    if draw.budget == "streaming":
        fixture("streaming")
        fixture("slots")([0, 3, 7][draw.seed % 3])
    if draw.context == "chunks":
        fixture("monkeypatch").setattr(ActivationBudget, "choose_chunk", lambda *_: CHUNK)
    if draw.context == "sheets":
        fixture("in_kv_blocks")([0, 20, 40][draw.seed // 3 % 3])
        fixture("page_room")(12_000)
    if draw.device.startswith("split"):
        fixture("force")(holds_activations=draw.device == "split", seed=draw.seed)
    return None if draw.device == "cpu" else fixture("gpu")


def budgets_of(draw, path, options):
    budgets = {"ram": 10**9, "gpu": 0 if draw.device == "cpu" else 10**9}
    options = {k: v for k, v in options.items() if k != "adapter"}
    if draw.device == "gpu at its least":
        budgets["gpu"] = offload.plan(path, **options | budgets).least_gpu_budget_bytes
    if draw.budget == "least":
        budgets["ram"] = offload.plan(path, **options | budgets).least_budget_bytes
    return budgets


def run_generate(path, options, prompts, scripts):
    model = offload.load(path, **options)
    return model, generate(model, prompts, lambda row, step: [scripts[row][step]])[1]


def run_batcher(path, options, prompts, scripts):
    plan = plan_load(inspect_model(path, Options.from_keywords(options)))
    costs = plan.pass_seconds()
    costs.chunk = lambda: 16
    model = api.start(plan)
    requests = [Request(list(p), STEPS, Recorder(s)) for p, s in zip(prompts, scripts, strict=True)]
    finish(Batcher(model, costs, plan.inspection.context, batch_size=8), *requests)
    for ending in (each.answerer.ending for each in requests):
        if ending.error:
            raise ending.error
    return model, torch.stack([torch.stack(each.answerer.logits) for each in requests]).cpu()
