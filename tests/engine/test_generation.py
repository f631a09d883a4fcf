import copy
import threading

import pytest
import torch
import transformers
from support.tiny import relative_error, token_ids, write_tiny

import offload
from offload.activations.context import chunkable_length
from offload.kernels.isa import available_isas


@pytest.fixture
def model(llama, streaming):
    return offload.load(llama, dtype=torch.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        {"num_beams": 3},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_generate_with_a_padded_batch(model, reference, options):
    ids, results = token_ids(3), []
    mask = (torch.arange(12) >= torch.tensor([[0], [3], [7]])).long()
    for each in (model, reference):
        torch.manual_seed(1)
        results.append(each.generate(ids, attention_mask=mask, max_new_tokens=10, **options))
    assert torch.equal(*results)


def test_an_assistant_which_crops_the_cache(model, reference, llama):
    ours = model.generate(token_ids(), max_new_tokens=15, assistant_model=offload.load(llama))
    assert torch.equal(ours, reference.generate(token_ids(), max_new_tokens=15))


def test_a_pipeline_and_a_streamer(model, reference, llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    options = {"max_new_tokens": 8, "do_sample": False}
    expected = transformers.pipeline("text-generation", reference, tokenizer=tokenizer)(
        "Hi", **options
    )
    assert (
        transformers.pipeline("text-generation", model, tokenizer=tokenizer)("Hi", **options)
        == expected
    )

    streamer = transformers.TextIteratorStreamer(tokenizer, skip_special_tokens=True, timeout=60)
    arguments = {**tokenizer("Hi", return_tensors="pt"), **options, "streamer": streamer}
    threading.Thread(target=model.generate, kwargs=arguments).start()
    assert "".join(streamer) == expected[0]["generated_text"]


def test_a_copied_cache_is_independent_and_a_long_one_moves(model, reference):
    ids = token_ids(1, 1024)
    cache = transformers.DynamicCache()
    model(ids[:, :20], past_key_values=cache)
    other = copy.deepcopy(cache)
    model(token_ids(seed=1), past_key_values=other)
    ours = model(ids[:, 20:], past_key_values=cache).logits
    assert relative_error(ours, reference(ids).logits[:, 20:]) < 1e-4


@pytest.mark.parametrize("keep", [0, 1, 500])
def test_a_long_prompt_goes_in_chunks_that_fit(llama, reference, keep):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = offload.load(
        llama, ram=offload.plan(llama, **options).least_budget_bytes + 8e6, **options
    )
    lengths = []
    model.model.norm.register_forward_hook(lambda _, args, out: lengths.append(out.shape[1]))
    asked = {"output_hidden_states": True, "logits_to_keep": keep}
    ours, expected = model(token_ids(1, 900), **asked), reference(token_ids(1, 900), **asked)
    assert sum(lengths) == 900
    assert 1 < len(lengths) < 20
    assert ours.keys() == expected.keys()
    for pair in zip(
        (ours.logits, *ours.hidden_states), (expected.logits, *expected.hidden_states), strict=True
    ):
        assert relative_error(*pair) < 1e-4


def test_stop_strings_leave_a_step_fused_whole(llama):
    model, tokenizer = offload.load(llama), offload.load_tokenizer(llama)
    lengths = {"min_new_tokens": 6, "max_new_tokens": 6}
    model.generate(token_ids(), stop_strings=["User:"], tokenizer=tokenizer, **lengths)
    assert offload.stats(model).fusion.fused == ("LlamaForCausalLM",)


def test_rotary_embeddings_that_depend_on_the_length_are_not_chunked(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    write_tiny(tmp_path, rope_parameters=rope, max_position_embeddings=100)
    model = offload.load(tmp_path)
    assert chunkable_length(model) == 100
    assert model(token_ids(1, 400)).logits.shape[1] == 400


def test_an_input_that_cannot_fit_names_a_budget_that_can(llama):
    model = offload.load(llama, ram=offload.plan(llama).least_budget_bytes)
    ids = token_ids(64, 500)
    with pytest.raises(offload.BudgetError, match="64 sequences of 500 tokens") as refusal:
        model(ids)
    assert model(token_ids()).logits.isfinite().all()
    assert offload.load(llama, ram=refusal.value.least_bytes)(ids).logits.isfinite().all()


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_isa_and_stored_dtype(tmp_path, streaming, monkeypatch, isa, stored):
    monkeypatch.setenv("OFFLOAD_ISA", isa)
    model_class = write_tiny(tmp_path, dtype=stored)
    expected = model_class.from_pretrained(tmp_path, dtype=torch.float32)(token_ids()).logits
    model = offload.load(tmp_path)
    assert offload.stats(model).kernels == isa
    assert model.dtype in (torch.float32, stored)
    tolerance = 1e-4 if model.dtype is torch.float32 else 0.03
    assert relative_error(model(token_ids()).logits, expected) < tolerance


def test_an_embedding_table_is_read_by_row(tmp_path, streaming):
    model_class = write_tiny(tmp_path, vocab_size=20_000, tie_word_embeddings=False)
    expected = model_class.from_pretrained(tmp_path).model.embed_tokens.weight
    model = offload.load(tmp_path)
    ids, before = torch.randint(20_000, (2, 30)), offload.stats(model).bytes_read
    assert torch.equal(model.model.embed_tokens(ids), expected[ids].to(model.dtype))
    assert 0 < offload.stats(model).bytes_read - before < expected.nbytes / 8
    with pytest.raises(IndexError):
        model.model.embed_tokens(torch.tensor([20_000]))
