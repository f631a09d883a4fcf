"""Decoding stays fused under PEFT's own modules. PEFT on a plain model is the reference."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.decoding import decode, is_one_program, write_decoder
from support.loras import write_lora
from support.pressure import prefetch_from
from support.tiny import relative_error, token_ids
from support.training import assert_same_weights

import offload

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FLOAT32 = {"dtype": torch.float32}


def wrapped(folder, name="qwen3_moe", is_trainable=False, **settings):
    """Returns PEFT's wrappers of an offloaded model and of a plain one, with the same adapter."""
    write_decoder(folder / "base", name)
    reference = write_lora(folder / "base", folder / "lora", 1, **settings)
    model = offload.load(folder / "base", **FLOAT32)
    return peft.PeftModel.from_pretrained(
        model, folder / "lora", is_trainable=is_trainable
    ).eval(), reference


def assert_fused_and_the_same(model, reference, **options):
    assert relative_error(decode(model, **options), decode(reference, **options)) < 1e-4
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    assert is_one_program(inner), offload.stats(inner).fusion


@pytest.mark.parametrize(
    "name",
    ["qwen3_moe", *(pytest.param(e, marks=pytest.mark.slow) for e in ("gpt_oss", "qwen3_next"))],
)
def test_the_core_runs_all_of_a_loaded_adapter(name, tmp_path, host_steps):
    write_decoder(tmp_path / "base", name)
    reference = write_lora(tmp_path / "base", tmp_path / "lora", 1, lambda e: e != "lm_head")
    model = offload.load(tmp_path / "base", adapter=tmp_path / "lora", **FLOAT32)
    assert_fused_and_the_same(model, reference, batch=1)
    assert_fused_and_the_same(model, reference, batch=2)
    assert not host_steps


def test_experts_that_stream_are_prefetched_with_their_adapter(tmp_path, slots):
    slots(9)
    model, reference = wrapped(tmp_path)
    prefetch_from(model.get_base_model(), 0)
    assert_fused_and_the_same(model, reference, batch=1)
    assert offload.stats(model.get_base_model()).experts.prefetch_hits


@pytest.mark.parametrize("is_trainable", [False, True])
def test_it_follows_all_that_peft_can_switch(is_trainable, tmp_path):
    pair = wrapped(tmp_path, is_trainable=is_trainable)
    write_lora(tmp_path / "base", tmp_path / "other", 2, lambda e: "expert" not in e, r=2)
    assert_fused_and_the_same(*pair)
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        assert_fused_and_the_same(*pair)
    assert_fused_and_the_same(*pair)
    for model in pair:
        for name, factor in model.named_parameters():
            if "lora_" in name:
                factor.data.mul_(-1.5)  # This leaves no trace in the tensor's version.
    assert_fused_and_the_same(*pair)
    with (
        peft.helpers.rescale_adapter_scale(pair[0], 0.5),
        peft.helpers.rescale_adapter_scale(pair[1], 0.5),
    ):
        assert_fused_and_the_same(*pair, steps=20)
    for model in pair:
        model.load_adapter(tmp_path / "other", "other")
        model.base_model.set_adapter(["default", "other"])
    assert_fused_and_the_same(*pair, steps=20)


def test_a_switch_within_generate(tmp_path):
    def switching(model):
        def switch(ids, scores):
            if ids.shape[1] == 15:
                model.base_model.disable_adapter_layers()
            return scores

        options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(token_ids(), logits_processor=[switch], **options).logits)

    assert relative_error(*map(switching, wrapped(tmp_path))) < 1e-4


def test_after_decoding_it_is_saved_and_trained_as_before(tmp_path):
    pair, ids = wrapped(tmp_path), token_ids()
    decode(pair[0])
    pair[0].save_pretrained(tmp_path / "again", save_embedding_layers=False)
    saved, first = (
        load_file(tmp_path / e / "adapter_model.safetensors") for e in ("again", "lora")
    )
    torch.testing.assert_close(saved, {name: first[name] for name in saved}, atol=0, rtol=0)
    for model, optimizer_class in zip(pair, (offload.AdamW, torch.optim.AdamW), strict=True):
        model.set_requires_grad("default")
        optimizer = optimizer_class([e for e in model.parameters() if e.requires_grad], eps=1e-3)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert_fused_and_the_same(*pair)


def test_decoding_under_disable_adapter_leaves_the_updates_alone(tmp_path):
    """torch's fused AdamW, which is Trainer's default, takes all its tensors to have one layout."""
    pair, ids = wrapped(tmp_path, "llama", is_trainable=True), token_ids()
    for model in pair:
        model.set_requires_grad("default")
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-2, eps=1e-4, fused=True)
        for step in range(2):
            model(ids, labels=ids).loss.backward()
            if step:
                with model.disable_adapter():
                    decode(model)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(*pair, 1e-4)


def test_after_decoding_safetensors_takes_its_state(tmp_path):
    pair = wrapped(tmp_path, "llama")
    decode(pair[0])
    state = peft.get_peft_model_state_dict(pair[0], save_embedding_layers=False)
    save_file(state, tmp_path / "saved")
    first = load_file(tmp_path / "lora" / "adapter_model.safetensors")
    for name, each in load_file(tmp_path / "saved").items():
        assert torch.equal(each, first[name])
    assert_fused_and_the_same(*pair)


def test_dora_is_left_to_peft(tmp_path):
    pair = wrapped(tmp_path, "llama", target_modules=["v_proj"], use_dora=True)
    assert relative_error(*map(decode, pair)) < 1e-4
    fusion = offload.stats(pair[0].get_base_model()).fusion
    assert "not plain LoRA" in fusion.unfused["LlamaForCausalLM"]
    assert "model.layers.0.mlp" in fusion.fused
