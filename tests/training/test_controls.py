"""The flags of `offload finetune` that shape its adapters, its rates and its logs."""

import json
import shutil
import sys

import numpy
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.causal_lms import write_causal_lm
from support.finetuning import (
    assert_same_results,
    killed_copy,
    logged,
    refusal,
    succeed,
    weights_in,
    write_rows,
)
from support.mixtures import write_mixture
from support.tiny import token_ids, write_tiny, write_tokenizer
from support.training import plain

import offload
from offload.training import paged_adapters
from offload.training.lora.targets import adaptable_matrices, choose_matrices
from offload.training.steps.schedule import RateCurve

IDS = token_ids(1, 12)
LORA = "--method", "lora", "--lora-rank", 4


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Each step, and each evaluation, takes the same sequence."""
    data = write_rows(
        tmp_path_factory.mktemp("data") / "ids.jsonl", [{"input_ids": IDS[0].tolist()}]
    )
    rest = "--steps", 4, "--save-every", 2, "--lr", 1e-2, "--dtype", "float32"
    return "--data", data, "--eval-data", data, *rest


@pytest.fixture(scope="module")
def shared_experts(tmp_path_factory):
    """A mixture whose shared experts have the same names as its routed ones."""
    write_mixture(folder := tmp_path_factory.mktemp("shared"), "deepseek_v3", layers=4)
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def first(llama, flags, tmp_path_factory):
    """A finished run of LoRA."""
    folder = tmp_path_factory.mktemp("first")
    succeed("finetune", llama, *flags, *LORA, "--tensorboard", "-o", folder)
    return folder


def through_peft(model, folder, **options):
    return peft.PeftModel.from_pretrained(plain(model), folder, **options)


def loss_of(model):
    return model(input_ids=IDS, labels=IDS).loss


def train_plainly(model, rates, clip):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0)
    for step, rate in enumerate(rates, 1):
        torch.manual_seed(int(numpy.random.SeedSequence([0, step, 0]).generate_state(1)[0]))
        loss_of(model.train()).backward()
        torch.nn.utils.clip_grad_norm_(trained, clip)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return peft.get_peft_model_state_dict(model)


def test_the_controls_make_pefts_updates(llama, flags, tmp_path):
    lora = "--lora-alpha", 3, "--lora-dropout", 0.3, "--lora-targets", "q_proj,down_proj"
    rates = "--lr-scheduler", "linear", "--warmup-steps", 2, "--min-lr-ratio", 0.5
    succeed(
        "finetune", llama, *flags, *LORA, *lora, *rates, "--max-grad-norm", 0.01, "-o", tmp_path
    )
    config = peft.LoraConfig(
        r=4, lora_alpha=3, lora_dropout=0.3, target_modules=["q_proj", "down_proj"]
    )
    model = plain(llama)
    torch.manual_seed(0)
    wanted = train_plainly(peft.get_peft_model(model, config), [5e-3, 1e-2, 7.5e-3, 5e-3], 0.01)
    torch.testing.assert_close(weights_in(tmp_path), wanted, atol=1e-4, rtol=0)
    assert min(logged(tmp_path, "grad_norm")) > 0.01
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_dropout"] == 0.3


@pytest.mark.parametrize("name", ["linear", "cosine", "constant"])
def test_the_rates_are_those_of_transformers(name):
    """transformers counts steps from 0, and so spends its first at a rate of zero."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    kind = "constant_with_warmup" if name == "constant" else name
    (rate_at,) = transformers.get_scheduler(kind, optimizer, 6, 20).lr_lambdas
    for curve in (RateCurve(name, 6, min_ratio=0), RateCurve(name, None, 0.28, 0)):
        steps = range(1, 21)
        assert [curve.at(e, 20) for e in steps] == pytest.approx([*map(rate_at, steps)])
    assert RateCurve(name, 0).at(1, 20) == RateCurve(name).at(1, 1) == 1


@pytest.mark.parametrize(
    ("more", "ranks"),
    [
        (("--lora-targets", "no-experts"), set()),
        pytest.param(("--lora-expert-rank", 2, "--lora-dropout", 0.1), {2}, marks=pytest.mark.slow),
        pytest.param(("--lora-targets", "experts"), {4}, marks=pytest.mark.slow),
    ],
)
def test_adapters_of_a_mixture_load_as_they_were_trained(
    more, ranks, shared_experts, flags, tmp_path, monkeypatch
):
    monkeypatch.setattr(paged_adapters, "LEAST_PAGED_ELEMENTS", 512)
    succeed("finetune", shared_experts, *flags, *LORA, *more, "--steps", 2, "-o", tmp_path)
    model = through_peft(shared_experts, tmp_path).eval()
    layers = [each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
    stacks = [each for each in layers if isinstance(each, peft.tuners.lora.ParamWrapper)]
    assert {each.r["default"] for each in stacks} == ranks
    assert {each.r["default"] for each in layers if each not in stacks} <= {4}
    assert {each.scaling["default"] for each in layers} == {2}
    assert peft.get_peft_model_state_dict(model).keys() == weights_in(tmp_path).keys()
    last = pytest.approx(logged(tmp_path, "held_out_loss")[-1], abs=1e-4)
    assert loss_of(model).item() == last
    assert (
        loss_of(offload.load(shared_experts, adapter=tmp_path, dtype=torch.float32)).item() == last
    )
    succeed("run", shared_experts, "1?", "--adapter", tmp_path, "-n", 2)
    further = tmp_path / "further"
    succeed("finetune", shared_experts, *flags, "--steps", 1, "--adapter", tmp_path, "-o", further)
    assert logged(further, "held_out_loss")[0] == last
    again = loss_of(through_peft(shared_experts, further).eval()).item()
    assert again == pytest.approx(logged(further, "held_out_loss")[-1], abs=1e-4)


def test_groups_and_names_choose_their_matrices(tmp_path):
    write_causal_lm(tmp_path, "qwen3_5_moe_text")
    matrices = adaptable_matrices(offload.load(tmp_path))

    def chosen(*targets):
        return {each.path for each in choose_matrices(matrices, targets)}

    def having(*words):
        return {each.path for each in matrices if any(word in each.path for word in words)}

    assert having("linear_attn") < chosen("attention") == having("linear_attn", "self_attn")
    assert chosen("experts") == having(".experts.")
    assert chosen("mlp") == having("shared_expert")
    assert chosen("no-experts") == chosen("attention", "mlp") == chosen("all") - chosen("experts")
    assert chosen("up_proj") == having("shared_expert.up_proj")
    assert chosen("gate_proj", "up_proj") == having("gate_proj", "up_proj") > having("gate_up_proj")
    assert chosen("layers.1.*") == having("layers.1.")


def test_a_plan_follows_the_flags(shared_experts, llama, first):
    def trained(model, *more):
        plan = json.loads(succeed("plan", model, "--train", "--json", *more).out)
        return plan["trained_parameters"]

    whole, dense = (
        trained(shared_experts, *LORA, "--lora-targets", e) for e in ("all", "no-experts")
    )
    assert trained(shared_experts, *LORA, "--lora-expert-rank", 1) == dense + (whole - dense) // 4
    assert trained(llama, "--adapter", first) == sum(map(torch.numel, weights_in(first).values()))


def test_an_adapter_is_trained_further_as_peft_would(llama, flags, first, tmp_path):
    source = shutil.copytree(first, tmp_path / "source")
    (source / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}!{% endfor %}"
    )
    job = "finetune", llama, *flags, "--adapter", source, "--lr-scheduler", "constant"
    succeed(*job, "-o", second := tmp_path / "second")
    wanted = train_plainly(through_peft(llama, first, is_trainable=True), [1e-2] * 4, 1)
    torch.testing.assert_close(weights_in(second), wanted, atol=1e-4, rtol=0)
    assert "!" in (second / "chat_template.jinja").read_text()
    assert (second / "offload_base.json").exists()
    succeed(*job, "-o", killed := killed_copy(second, tmp_path / "killed", 4), "--resume")
    assert_same_results(killed, second)
    assert "only read" in refusal(*job, "-o", source, "--resume")
    assert_same_results(source, first)
    shutil.copy(second / "adapter_model.safetensors", source)
    assert "another --adapter" in refusal(*job, "-o", second, "--resume")


def test_an_adapter_that_cannot_go_on_is_refused(llama, flags, first, tmp_path):
    write_tiny(tmp_path / "other", tie_word_embeddings=True, initializer_range=0.5)
    write_tokenizer(tmp_path / "other")
    source = shutil.copytree(first, tmp_path / "source")
    job = *flags, "--adapter", source, "-o", tmp_path / "new"
    assert "has other weights" in refusal("finetune", tmp_path / "other", *job)
    assert "keeps the ranks" in refusal("finetune", llama, *job, "--lora-rank", 8)
    assert "trains every weight" in refusal("finetune", llama, *job, "--method", "full")
    whole = {"base_model.model.model.embed_tokens.weight": torch.zeros(200, 8)}
    save_file(weights_in(first) | whole, source / "adapter_model.safetensors")
    assert "holds all of" in refusal("finetune", llama, *job)
    config = json.loads((path := source / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"modules_to_save": ["lm_head"]}))
    assert "has modules_to_save" in refusal("finetune", llama, *job)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ((*LORA, "--lora-targets", "q_proj,w_proj"), "w_proj matches no matrix"),
        ((*LORA, "--lora-targets", "experts"), "the groups attention, mlp, and the names q_proj"),
        ((*LORA, "--lora-targets", ","), "takes names or groups"),
        ((*LORA, "--lora-expert-rank", 2), "none is a target"),
        ((*LORA, "--lora-dropout", 1), "under 1"),
        ((*LORA, "--lora-alpha", "nan"), "above zero"),
        (("--lora-alpha", 8), "Use --method lora"),
        (("--method", "dpo", "--lora-rank", 8), "Use --method dpo-lora"),
        (("--method", "dpo-lora", "--lora-dropout", 0.1), "without dropout"),
        (("--adapter", ""), "--adapter is empty"),
        (("--beta", 0.2), "is for --method dpo"),
        (("--lr-scheduler", "wsd"), "cosine, linear, constant"),
        (("--warmup-steps", 1, "--warmup-ratio", 0.1), "not both"),
        (("--max-grad-norm", -1), "zero or more"),
        (("--raw", "--chat-template", "x.jinja"), "no chat template"),
    ],
)
def test_a_flag_that_would_not_be_followed_is_refused(more, words, llama, flags, tmp_path):
    assert words in refusal("finetune", llama, *flags, *more, "-o", tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change",
    [
        ("--lora-alpha", 5),
        ("--lora-dropout", 0.1),
        ("--lora-targets", "attention"),
        ("--lora-expert-rank", 1),
        ("--lr-scheduler", "linear"),
        ("--warmup-steps", 0),
        ("--warmup-ratio", 0.5),
        ("--min-lr-ratio", 0),
        ("--max-grad-norm", 0),
        ("--raw",),
    ],
)
def test_a_changed_control_is_named_on_resuming(change, llama, flags, first):
    error = refusal("finetune", llama, *flags, *LORA, *change, "-o", first, "--resume")
    assert "was started with" in error
    assert change[0] in error


def test_tensorboard_shows_each_step_once(llama, flags, first, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = "finetune", llama, *flags, *LORA, "--tensorboard", "--resume"
    resumed, late = (killed_copy(first, tmp_path / name, 4) for name in ("resumed", "late"))
    shutil.rmtree(late / "tensorboard")  # as if the flag were given only now
    for folder in (resumed, late):
        succeed(*job, "-o", folder)
        events = EventAccumulator(str(folder / "tensorboard")).Reload()
        for tag, name, steps in (
            ("train/loss", "loss", [1, 2, 3, 4]),
            ("train/lr", "lr", [1, 2, 3, 4]),
            ("eval/loss", "held_out_loss", [0, 2, 4]),
        ):
            assert [each.step for each in events.Scalars(tag)] == steps
            assert [each.value for each in events.Scalars(tag)] == pytest.approx(
                logged(first, name)
            )
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "pip install tensorboard" in refusal(*job, "-o", tmp_path / "new")
