"""Inputs that pass the context or the budget are refused in time, and with a figure that works."""

import pytest
import torch
from support.tiny import token_ids, write_tiny

import offload


def load_least(folder, extra=0):
    return offload.load(folder, ram=offload.plan(folder).least_budget_bytes + extra)


def test_scores_that_generate_keeps_count(tmp_path):
    write_tiny(tmp_path, vocab_size=50_000)
    model, options = load_least(tmp_path, 10**7), {"min_new_tokens": 60, "max_new_tokens": 60}
    for _ in range(2):
        assert model.generate(token_ids(4), **options).shape == (4, 72)
        with pytest.raises(offload.BudgetError):
            model.generate(
                token_ids(4), return_dict_in_generate=True, output_scores=True, **options
            )


def test_a_static_cache_is_refused_before_any_layer_runs(llama):
    model = load_least(llama)
    model.model.layers[0].register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    with pytest.raises(offload.BudgetError):
        model.generate(
            token_ids(), max_new_tokens=1, cache_implementation="static", max_cache_len=10**6
        )


def test_an_encoder_decoder_names_a_budget_that_works(tmp_path):
    write_tiny(tmp_path, "t5", "Seq2SeqLM", decoder_start_token_id=0)
    ids, options = token_ids(1, 700), {"num_beams": 40, "max_new_tokens": 3}
    model = load_least(tmp_path)
    model.encoder.register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    with pytest.raises(offload.BudgetError) as refusal:
        model.generate(ids, **options)
    model = offload.load(tmp_path, ram=refusal.value.least_bytes)
    assert len(model.generate(ids, **options)) == 1
    with pytest.raises(offload.BudgetError):
        model.generate(token_ids(1, 1400), output_attentions=True, return_dict_in_generate=True)


def test_a_windowed_vision_model_has_a_modest_least_budget(tmp_path):
    write_tiny(tmp_path, "swin", "ImageClassification", depths=[1, 1], num_heads=[2, 4])
    model = load_least(tmp_path)
    assert offload.stats(model).budget_bytes < 120e6
    assert model(torch.randn(1, 3, 224, 224, dtype=model.dtype)).logits.isfinite().all()


@pytest.mark.parametrize(("name", "auto"), [("bert", "MaskedLM"), ("bart", "Seq2SeqLM")])
def test_a_long_input_to_an_encoder(tmp_path, name, auto):
    write_tiny(tmp_path, name, auto, max_position_embeddings=50)
    with pytest.raises(offload.OffloadError, match="51 tokens, and the context holds 50"):
        offload.load(tmp_path)(token_ids(1, 51))


def test_an_answer_that_passes_the_table_of_positions(tmp_path):
    write_tiny(tmp_path, "gpt2", n_positions=16)
    with pytest.raises(offload.OffloadError, match="context of 16 tokens is full"):
        offload.load(tmp_path).generate(token_ids(), min_new_tokens=9, max_new_tokens=9)


def test_ctx_size_limits_the_prompt_and_not_the_answer(llama):
    options = {"min_new_tokens": 9, "max_new_tokens": 9, "use_cache": False}
    assert offload.load(llama, ctx_size=16).generate(token_ids(), **options).shape == (1, 21)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 16, "max_new_tokens": 4},
        {"max_new_tokens": 60, "return_dict_in_generate": True, "output_logits": True},
        {"max_new_tokens": 3, "do_sample": True, "num_return_sequences": 12, "use_cache": False},
    ],
)
def test_the_first_refusal_of_a_generation_names_a_budget_for_all_of_it(tmp_path, options):
    write_tiny(tmp_path, vocab_size=250_000, eos_token_id=None)
    with pytest.raises(offload.BudgetError) as refusal:
        load_least(tmp_path).generate(token_ids(), **options)
    least = refusal.value.least_bytes
    offload.load(tmp_path, ram=least).generate(token_ids(), **options)
    with pytest.raises(offload.BudgetError):
        offload.load(tmp_path, ram=least * 3 // 4).generate(token_ids(), **options)
