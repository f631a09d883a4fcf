"""What editors and evaluation tools ask of plain text: scored prompts, infilling and tokens."""

import openai
import pytest
import torch
import transformers
from support.batches import finish, open_pair, tokens
from support.servers import serving
from support.templates import (
    QUESTION,
    TOOLS,
    end_tokens,
    exchange,
    make_model,
    make_tokenizer,
    trl_templates,
)

from offload.chat.messages import Delta
from offload.chat.template import ChatTemplate, Prompt
from offload.decoding.batching.request import Request, Token
from offload.decoding.replies.answer import Update
from offload.serving.apis.completions import Completion
from offload.serving.errors import RequestError
from offload.serving.protocol import TextBody
from offload.serving.service import Defaults, Job, Service

TEXT = "A text that is read twice, and is long enough to be kept as a prefix. " * 5


@pytest.fixture(scope="module")
def server(llama):
    with serving(llama, "--dtype", "float32") as own:
        yield own


@pytest.fixture(scope="module")
def tokenizer(llama):
    return transformers.AutoTokenizer.from_pretrained(llama)


@torch.no_grad()
def logprobs_of(reference, ids):
    scores = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return scores.gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist(), scores


def service_for(template, **tokens):
    tokenizer = make_tokenizer(template, **tokens)
    ends = end_tokens(tokenizer)
    return Service(make_model(tokenizer, ends), ChatTemplate(tokenizer, ends), Defaults())


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echoed_prompt_has_the_models_log_probabilities(
    server, tokenizer, reference, max_tokens
):
    plain = server.complete(TEXT, max_tokens=2, logprobs=1).choices[0]
    ids = tokenizer.encode(TEXT)
    expected, scores = logprobs_of(reference, ids)
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    reply = server.complete([ids, ids[:1]], **options)
    ours = reply.choices[0].logprobs
    assert (ours.token_logprobs[0], ours.top_logprobs[0]) == (None, None)
    expected += plain.logprobs.token_logprobs[:max_tokens]
    assert ours.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    best = [max(each.values()) for each in ours.top_logprobs[1 : len(ids)]]
    for token, logprob, others in zip(
        ours.tokens, ours.token_logprobs, ours.top_logprobs, strict=True
    ):
        assert others is None or others[token] >= logprob
    assert best == pytest.approx(scores.amax(1).tolist(), abs=1e-4)
    assert len(reply.choices[1].logprobs.tokens) == 1 + max_tokens
    assert reply.usage.completion_tokens == 2 * max_tokens
    chunks = [each.choices[0] for each in server.complete(TEXT, stream=True, **options)]
    assert "".join(each.text for each in chunks) == TEXT + (plain.text if max_tokens else "")
    assert [at for each in chunks for at in each.logprobs.text_offset] == ours.text_offset


def test_offsets_count_the_characters_of_the_echoed_text():
    tokenizer, text = make_tokenizer(None), "\N{SNOWMAN} is hére"
    ids = [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]
    body = TextBody.of({"prompt": text, "echo": True, "logprobs": 0, "stream": True})
    reply = Completion(body, Job([Prompt(ids, frozenset())], [None], None), "m", tokenizer)
    offsets = []
    for part in (ids[1:3], ids[3:]):  # The first chunk ends within a character.
        (choice,) = reply.chunk(0, Update(Delta(), [Token(each) for each in part]))["choices"]
        offsets += choice["logprobs"]["text_offset"]
    assert offsets == [0, *(at for at, each in enumerate(text) for _ in each.encode())]


class Scorer:
    temperature = 0

    def __init__(self):
        self.logprobs = []

    def score(self, ids, logits):
        self.logprobs += [row.log_softmax(-1)[e].item() for e, row in zip(ids, logits, strict=True)]

    def choose(self, ids, logits):
        return Token(5)

    def accept(self, token):
        return True

    def count_allowed(self, draft):
        return 0

    def end(self, ending):
        self.ending = ending


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_text"])
def test_prompts_are_scored_once_across_chunks_and_pauses(tmp_path, name):
    reference, _, batcher = open_pair(tmp_path, name, gpu=0)
    requests = [Request(tokens(n, n), 2, own := Scorer(), score=own.score) for n in (40, 17, 33)]

    def pause(step):
        if step == 2:
            batcher._roster.pause_youngest()

    for each in finish(batcher, *requests, between=pause):
        expected, _ = logprobs_of(reference, each.ids[:-2])
        assert each.answerer.logprobs == pytest.approx(expected, abs=1e-4)
        assert each.answerer.ending[:2] == ("length", 2)


@pytest.mark.parametrize(
    "form",
    [
        "<|fim_prefix|>{}<|fim_suffix|>{}<|fim_middle|>",
        "<fim_prefix>{}<fim_suffix>{}<fim_middle>",
        "<｜fim▁begin｜>{}<｜fim▁hole｜>{}<｜fim▁end｜>",  # noqa: RUF001
        "[SUFFIX]{1}[PREFIX]{0}",
    ],
)
def test_a_suffix_makes_the_models_own_prompt_for_infilling(form):
    markers = form.format(" ", " ").split()
    service = service_for(None, plain=markers, special=["<|file_sep|>"])
    prefix, suffix = f"a = '{markers[0]}'\ndef f(", f"): '{markers[-1]}<|file_sep|>'"
    job = service.prepare(TextBody.of({"prompt": prefix, "suffix": suffix}), print)
    (prompt,), tokenizer = job.prompts, service.tokenizer
    assert tokenizer.decode(prompt.ids) == form.format(prefix, suffix)
    assert [e for e in prompt.ids if e >= 256] == tokenizer.convert_tokens_to_ids(markers)
    assert tokenizer.convert_tokens_to_ids("<|file_sep|>") in prompt.end_tokens


def test_a_model_that_cannot_infill_says_so(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.complete(suffix="b")
    assert (caught.value.param, caught.value.code) == ("suffix", "unsupported_parameter")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "gptoss", "gemma3"])
@pytest.mark.parametrize("start", ["It is", "It is "])
def test_a_final_message_is_continued_as_transformers_does(name, start):
    service = service_for(trl_templates()[name])
    messages = [QUESTION, {"role": "assistant", "content": start}]
    request = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    got = exchange(service, request, " done.\n\nYes")
    expected = service.tokenizer.apply_chat_template(
        messages, continue_final_message=True, tokenize=False
    )
    assert (got.prompt, got.content, got.reasoning) == (expected, " done.\n\nYes", "")
    assert exchange(service, request | {"tools": TOOLS[1:]}, " done").content == " done"
    with pytest.raises(RequestError, match="Only an assistant's"):
        exchange(service, request | {"messages": [QUESTION]})


def test_tokens_in_both_servers_spellings(server, tokenizer):
    def post(path, **fields):
        return server.http.post(path, json=fields).raise_for_status().json()

    bare = tokenizer.encode("Hi", add_special_tokens=False)
    assert post("/tokenize", content="Hi") == {"tokens": bare, "count": 2}
    assert post("/tokenize", prompt="Hi")["tokens"] == tokenizer.encode("Hi")
    assert post("/tokenize", content="Hi", add_special=True)["tokens"] == tokenizer.encode("Hi")
    assert post("/tokenize", content="Hi", with_pieces=True)["tokens"][1] == {
        "id": bare[1],
        "piece": "i",
    }
    assert post("/tokenize", content="")["tokens"] == []
    chat = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True).input_ids
    assert post("/tokenize", messages=[QUESTION])["tokens"] == chat
    assert post("/detokenize", tokens=bare) == {"content": "Hi", "prompt": "Hi"}
    for bad in ({"tokens": [10**6]}, {"tokens": "a"}, {}):
        assert server.http.post("/detokenize", json=bad).json()["error"]["param"] == "tokens"


def test_the_spellings_and_hints_of_other_servers(server):
    theirs = {
        "repeat_penalty": 3,
        "n_predict": 12,
        "seed": -1,
        "keep_alive": "5m",
        "typical_p": 1.0,
    }
    got = server.complete(max_tokens=None, extra_body=theirs).choices[0].text
    ours = server.complete(max_tokens=12, extra_body={"repetition_penalty": 3}).choices[0].text
    assert got == ours != server.complete(max_tokens=12).choices[0].text
    endless = server.complete("a" * 1000, max_tokens=-1, logit_bias={"2": -100})
    assert endless.usage.total_tokens == 1024
