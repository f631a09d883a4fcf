"""Each patch of Trainer, PEFT and TRL has its effect, spares other models, and needs its target."""

import copy
import functools
import gc
from unittest import mock

import peft
import pytest
import torch
import transformers
import trl.trainer.utils
from support.tiny import token_ids, write_tiny
from support.training import FLOAT32, batch, plain, with_lora
from torch.overrides import TorchFunctionMode

import offload
from offload.integrations.patching import surround_while_alive
from offload.tensor.offloaded import OffloadedTensor
from offload.training import logits, token_scores

ON_EXPERTS = {"target_modules": [], "target_parameters": ["experts.down_proj"]}


class Holder:
    pass


@pytest.fixture
def greeter():
    class Greeter:
        def greet(self, name):
            return f"hello {name}"

    return Greeter


def shout(_, greet, args, kwargs):
    return greet(*args, **kwargs).upper() + "!"


def test_a_class_is_patched_once_and_until_its_last_holder_is_gone(greeter):
    original, holders = greeter.greet, [Holder(), Holder()]
    for index in (0, 1, 1):
        surround_while_alive(holders[index], greeter, "greet", shout)
    while holders:
        assert greeter().greet(name="you") == "HELLO YOU!"
        holders.pop()
    assert greeter.greet is original


def test_a_later_patch_by_someone_else_survives_ours(greeter):
    surround_while_alive(holder := Holder(), greeter, "greet", shout)
    greeter.greet = theirs = functools.wraps(greeter.greet)(lambda *_: None)
    del holder
    assert greeter.greet is theirs


def test_peft_is_patched_only_while_a_model_is_alive(llama, monkeypatch):
    original = peft.PeftModel.save_pretrained
    original = getattr(original, "__wrapped__", original)
    # Other tests' models may still be alive, and they hold the real class.
    stand_in = type("PeftModel", (), {"save_pretrained": original})
    monkeypatch.setattr(peft, "PeftModel", stand_in)
    model = offload.load(llama)
    model(token_ids())
    assert stand_in.save_pretrained is not original
    del model
    gc.collect()
    assert stand_in.save_pretrained is original


def test_peft_records_the_base_of_offloaded_models_alone(llama, tmp_path):
    models = {"ours": offload.load(llama), "plain": plain(llama)}
    for name, model in models.items():
        with_lora(model).save_pretrained(save_directory=tmp_path / name)
    assert [each.parent.name for each in tmp_path.glob("*/offload_base.json")] == ["ours"]


def test_a_copy_of_a_model_saves_its_own_adapter(llama, tmp_path):
    twin = copy.deepcopy(offload.load(llama))
    twin.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    twin.save_pretrained(tmp_path)
    assert {"adapter_config.json", "offload_base.json"} <= {e.name for e in tmp_path.iterdir()}


def test_lora_on_experts_never_builds_the_whole_stack(mixture):
    models = offload.load(mixture[0], **FLOAT32), plain(mixture[0])
    ours, reference = (with_lora(each, init_lora_weights=False, **ON_EXPERTS) for each in models)
    parametrize, found = torch.nn.utils.parametrize, []
    for model, is_whole in ((ours, False), (reference, True)):
        with mock.patch.object(parametrize, "cached", wraps=parametrize.cached) as adds_to_stack:
            found.append(model(**batch(0)).loss)
        assert adds_to_stack.called == is_whole
    torch.testing.assert_close(*found)


def train(model, folder, resume=None):
    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids(2, 8).tolist()]
    settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, max_steps=2, save_steps=1, **settings)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume)
    return trainer


def test_a_trainer_maps_the_optimizers_file_only_for_an_offloaded_model(llama, tmp_path):
    train(plain(llama), tmp_path)
    load, mapped = torch.load, []

    def watched(path, **options):
        if str(path).endswith("optimizer.pt"):
            mapped.append(torch.utils.serialization.config.load.mmap)
        return load(path, **options)

    models = offload.load(llama, train=True, **FLOAT32), plain(llama)
    with mock.patch.object(torch, "load", watched):
        ours, _ = [train(each, tmp_path / "b", str(tmp_path / "checkpoint-1")) for each in models]
    assert mapped == [True, False]
    state = ours.optimizer.state[models[0].model.layers[0].mlp.up_proj.weight]
    assert isinstance(state["exp_avg"], OffloadedTensor)


def trl_loss(model, **inputs):
    trl.trainer.utils.add_fused_lm_head(model)
    return model(**batch(0), **inputs, fused_lm_head=True).loss


@pytest.mark.parametrize("trains", [True, False], ids=["trained", "a frozen reference"])
def test_trls_own_loss_takes_fewer_rows_only_of_an_offloaded_head(llama, monkeypatch, trains):
    monkeypatch.setattr(logits, "SLICE_BYTES", 4096)
    widths = []

    class Widths(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.empty and isinstance(args[0], tuple) and args[0][:1] == (22,):
                widths.append(args[0][-1])  # A row for each label, which TRL fills with logits.
            return func(*args, **kwargs or {})

    models, losses, widest = (offload.load(llama, train=trains, **FLOAT32), plain(llama)), [], []
    for model in models:
        widths.clear()
        with Widths():
            losses.append(trl_loss(model, score_ids=token_ids(2, 12)[..., None]))
        widest.append(max(widths))
    assert widest[0] <= 128 < models[0].config.vocab_size < widest[1]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0}),
    ],
)
def test_trls_scores_and_their_gradients_without_its_own_loss(
    name, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(logits, "SLICE_BYTES", 4096)
    monkeypatch.setattr(token_scores, "_MOST_TOKENS", 16)
    write_tiny(tmp_path, name, **settings)
    fields, found = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"), []
    inputs, reference = batch(0), plain(tmp_path)
    inputs["labels"][1, 1:] = reference(inputs["input_ids"]).logits[1, :-1].argmax(-1)
    function = trl.trainer.utils._ChunkedLogProbFunction
    for model in (offload.load(tmp_path, train=True, **FLOAT32), reference):
        trl.trainer.utils.add_fused_lm_head(model, temperature=0.7, outputs=fields)
        with mock.patch.object(function, "backward", side_effect=function.backward) as theirs:
            output = model(**inputs, fused_lm_head=True)
            (output.loss + output.entropy.square().mean()).backward()
        assert theirs.called == (model is reference)
        gradients = [torch.tensor(each.grad.tolist()) for each in model.parameters()]
        found.append(([output[each] for each in fields], gradients))
    assert output.is_top1.any()
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-4)


def test_a_trl_that_is_older_than_its_chunked_loss_is_left_alone(llama, monkeypatch):
    monkeypatch.delattr(trl.trainer.utils, "_ChunkedLogProbFunction")
    monkeypatch.setattr(trl, "__version__", "0.29.0")
    offload.load(llama, train=True).model(token_ids()).last_hidden_state.sum().backward()


@pytest.mark.parametrize(
    ("owner", "name", "use"),
    [
        (peft, "PeftModel", lambda model: model(token_ids())),
        (
            peft.tuners.lora.ParamWrapper,
            "_activate_lora",
            lambda model: with_lora(model, **ON_EXPERTS)(**batch(0)),
        ),
        (
            transformers.Trainer,
            "_load_optimizer_and_scheduler",
            lambda model: model.load_state_dict({}, strict=False),
        ),
        (trl.trainer.utils, "_ChunkedLogProbFunction", trl_loss),
    ],
)
def test_a_target_that_has_gone_is_named(owner, name, use, mixture, monkeypatch):
    model = offload.load(mixture[0], train=True, **FLOAT32)
    monkeypatch.delattr(owner, name)
    with pytest.raises(offload.OffloadError, match=f"{name}, which"):
        use(model)


def test_a_loss_without_a_chunk_size_is_named(llama, monkeypatch):
    class Renamed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight, *others):
            raise AssertionError("It would take the whole head.")

    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", Renamed)
    with pytest.raises(offload.OffloadError, match="chunk_size"):
        trl_loss(offload.load(llama, train=True, **FLOAT32))
