"""Every command answers as transformers' `generate` does, whatever the generation config says."""

import json

import pytest
import torch
import transformers
from support.batches import finish, start
from support.commands import invoke
from support.tiny import VOCABULARY, write_tiny, write_tokenizer
from support.versions import skip_unless_recent

from offload.base.errors import UsageError
from offload.chat.end_tokens import declared_end_tokens
from offload.chat.sampling import GenerationSettings, Sampling
from offload.chat.template import ChatTemplate
from offload.decoding.conversation import Conversation
from offload.decoding.replies.choosing import Sampler
from offload.serving.protocol import TextBody
from offload.serving.service import Defaults, Service

PROMPT, END, CONTEXT, SEED = "hello hello", 2, 64, 7
SAMPLES = {"do_sample": True}
LIKES_TO_END = {"sequence_bias": [[[END], 50.0]]}
LIKES_TWO = {"sequence_bias": [[[101], 50.0], [[102], 40.0]]}  # which are "a" and "b"
# Each case is a generation config, and the settings whose effect on it is tested.
CASES = [
    ({}, SAMPLES),
    (SAMPLES, {"top_k": 0}),
    (SAMPLES, {"top_k": 3}),
    (SAMPLES, {"top_p": 0.3}),
    (SAMPLES, {"min_p": 0.9}),
    (SAMPLES, {"top_h": 0.3}),
    (SAMPLES, {"typical_p": 0.2}),
    (SAMPLES, {"epsilon_cutoff": 0.022}),
    (SAMPLES | {"top_k": 0, "sequence_bias": [[[101], 5.0]]}, {"eta_cutoff": 0.9}),
    (SAMPLES, {"temperature": 0.05}),
    (SAMPLES, {"watermarking_config": {"bias": 5.0}}),
    (SAMPLES, {"watermarking_config": {"ngram_len": 2, "keys": [1, 2, 3]}}),
    ({}, LIKES_TWO),
    ({}, {"encoder_repetition_penalty": 50.0}),
    ({"sequence_bias": [[[112], 50.0]]}, {"encoder_no_repeat_ngram_size": 2}),
    (LIKES_TWO, {"repetition_penalty": 2.0}),
    (LIKES_TWO, {"no_repeat_ngram_size": 2}),
    (LIKES_TWO, {"bad_words_ids": [[101, 101]]}),
    (LIKES_TWO, {"suppress_tokens": [101]}),
    (LIKES_TWO, {"begin_suppress_tokens": [101]}),
    (LIKES_TWO, {"stop_strings": ["aaa"]}),
    (LIKES_TWO, {"forced_eos_token_id": END}),
    (LIKES_TWO, {"exponential_decay_length_penalty": [2, 9.0]}),
    (LIKES_TWO, {"max_new_tokens": 5}),
    (LIKES_TWO | {"max_new_tokens": None}, {"max_length": 15}),
    (LIKES_TWO, {"max_time": 1e-9}),
    (LIKES_TO_END, {"min_new_tokens": 4}),
    (LIKES_TO_END, {"min_length": 14}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tiny(own := tmp_path_factory.mktemp("sampling"), dtype=torch.float32)
    write_tokenizer(own)
    return own


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def loaded(folder):
    return start(folder, gpu=0)


def template_of(model, tokenizer):
    ends = declared_end_tokens(model.generation_config, model.config, tokenizer)
    return ChatTemplate(tokenizer, ends, CONTEXT)


def configured(model, settings):
    usual = {"eos_token_id": END, "max_new_tokens": 16}
    model.generation_config = transformers.GenerationConfig(**usual | settings)
    return model


def generated(model, tokenizer, **keywords):
    given = tokenizer(PROMPT, return_tensors="pt")
    torch.manual_seed(SEED)
    ids = model.generate(given.input_ids, tokenizer=tokenizer, **keywords)
    return ids[0, given.input_ids.shape[1] :].tolist()


def run(model, tokenizer, sampling, batcher=None):
    conversation = Conversation(template_of(model, tokenizer), None, True)
    conversation.batcher = batcher
    reply = conversation.ask(model, PROMPT, sampling, lambda text: None)
    return reply.token_ids, reply.finish_reason


def served(model, tokenizer, batcher, **fields):
    updates, body = [], TextBody.of({"prompt": PROMPT} | fields)
    job = Service(model, template_of(model, tokenizer), Defaults()).prepare(
        body, lambda _, update: updates.append(update)
    )
    (request,) = finish(batcher, *job.requests)
    return request.ids[len(job.prompts[0].ids) :], updates[-1].ending.reason


def settings_of(model, tokenizer, settings, **asked):
    sampling = Sampling(**{"max_tokens": None} | asked)
    return GenerationSettings(configured(model, settings), tokenizer, sampling, {END}, CONTEXT)


@pytest.mark.parametrize(("base", "setting"), CASES, ids=["-".join(each) for _, each in CASES])
def test_every_command_gives_the_text_of_generate(loaded, reference, tokenizer, base, setting):
    if "ngram_len" in setting.get("watermarking_config", ()):
        skip_unless_recent("a generation config cannot hold SynthID's watermark")
    without = generated(configured(reference, base), tokenizer)
    expected = generated(configured(reference, base | setting), tokenizer)
    assert expected != without
    model, batcher = configured(loaded[0], base | setting), loaded[1]
    alone = run(model, tokenizer, Sampling(None, seed=SEED))
    assert alone[0] == expected
    assert run(model, tokenizer, Sampling(None, seed=SEED), batcher) == alone
    assert served(model, tokenizer, batcher, seed=SEED) == alone


@pytest.mark.parametrize(
    ("asked", "keywords"),
    [
        ({"temperature": 0}, {"do_sample": False}),
        ({"temperature": 2}, {"temperature": 2.0}),
        ({"top_k": 0, "top_p": 0.9}, {"top_k": 0, "top_p": 0.9}),
        ({"max_tokens": 20}, {"max_new_tokens": 20}),
    ],
)
def test_the_user_comes_before_the_config(loaded, reference, tokenizer, asked, keywords):
    own = SAMPLES | {"temperature": 0.1, "top_k": 5, "no_repeat_ngram_size": 2}
    expected = generated(configured(reference, own), tokenizer, **keywords)
    assert expected != generated(reference, tokenizer)
    model, sampling = (
        configured(loaded[0], own),
        Sampling(**{"max_tokens": None} | asked, seed=SEED),
    )
    assert run(model, tokenizer, sampling)[0] == expected
    assert served(model, tokenizer, loaded[1], seed=SEED, **asked)[0] == expected


def test_the_scores_are_those_of_generate(loaded, reference, tokenizer):
    own = SAMPLES | {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.3}
    own |= {"min_new_tokens": 3, "renormalize_logits": True}
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    output = configured(reference, own).generate(
        prompt, output_scores=True, output_logits=True, return_dict_in_generate=True
    )
    processors = settings_of(loaded[0], tokenizer, own).processors(prompt)
    for step, (logits, scores) in enumerate(zip(output.logits, output.scores, strict=True)):
        assert torch.equal(
            processors(output.sequences[:, : prompt.shape[1] + step], logits), scores
        )


def test_sampling_without_a_seed_follows_the_distribution(loaded, tokenizer):
    chooser = Sampler(settings_of(loaded[0], tokenizer, {}, temperature=1, top_k=3), None)
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
    count = 10_000  # The tolerance is then six standard deviations.
    drawn = torch.tensor([chooser.choose([0], logits, None).id for _ in range(count)])
    assert torch.allclose(drawn.bincount() / count, torch.tensor([0, 2, 3, 4]) / 9, atol=0.03)


def test_settings_that_are_off_cost_nothing(loaded, tokenizer):
    off = SAMPLES | {"temperature": 1, "top_k": 0, "min_p": 0, "bad_words_ids": []}
    assert not settings_of(loaded[0], tokenizer, off).processors(torch.tensor([[5]]))


@pytest.mark.parametrize(
    ("own", "most"),
    [({}, 9), ({"max_length": 30}, 20), ({"max_length": 10}, 9), ({"max_new_tokens": 40}, 40)],
)
def test_the_default_limit_comes_last(loaded, tokenizer, own, most):
    own = {"max_new_tokens": None} | own
    assert settings_of(loaded[0], tokenizer, own, default_max_tokens=9).max_tokens(10) == most


def test_a_grammar_comes_before_the_config(loaded, tokenizer):
    chooser = Sampler(settings_of(loaded[0], tokenizer, SAMPLES | {"suppress_tokens": [5]}), 0)
    only_five = torch.arange(VOCABULARY) == 5
    assert chooser.choose([4], torch.zeros(VOCABULARY), only_five).id == 5


@pytest.mark.parametrize(
    "own",
    [
        {"num_beams": 4},
        {"guidance_scale": 1.5},
        {"penalty_alpha": 0.6},
        {"dola_layers": "low"},
        {"force_words_ids": [[5]]},
        {"token_healing": True},
        {"cache_implementation": "quantized"},
    ],
    ids="-".join,
)
def test_what_a_batch_cannot_follow_is_refused_with_a_way_past(loaded, reference, tokenizer, own):
    model, (name,) = configured(loaded[0], own), own
    with pytest.raises(UsageError, match=name):
        Service(model, template_of(model, tokenizer), Defaults())
    with pytest.raises(UsageError, match=name) as refusal:
        run(model, tokenizer, Sampling(None))
    remedy = json.loads(str(refusal.value).split("'")[-2])
    expected = generated(configured(reference, {}), tokenizer)
    assert run(model, tokenizer, Sampling(None, generation_config=remedy))[0] == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"top_kay": 3}, "top_kay"),
        (SAMPLES | {"top_k": -3}, "top_k"),
        ({"bad_words_ids": [[VOCABULARY]]}, "vocabulary"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
    ],
)
def test_a_bad_setting_stops_the_start(loaded, tokenizer, given, cause):
    defaults = Defaults(Sampling(None, generation_config=given))
    with pytest.raises(UsageError, match=cause):
        Service(configured(loaded[0], {}), template_of(loaded[0], tokenizer), defaults)


def test_run_and_a_batch_agree_from_the_command_line(tmp_path):
    write_tiny(model := tmp_path / "model", dtype=torch.float32)
    write_tokenizer(model)
    own = SAMPLES | {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(101))}
    (model / "generation_config.json").write_text(json.dumps(own))
    (rows := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "Hi", "seed": SEED}))
    alone = invoke("run", model, "Hi", "-n", 20, "--seed", SEED, "--json")
    invoke("run", model, "--prompts", rows, "--output", tmp_path / "out.jsonl", "-n", 20)
    text = json.loads(alone.out)["text"]
    assert len(set(text)) == 20
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == text
