"""The official client against a real server process."""

import asyncio
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import openai
import pytest
import torch
import transformers
from support.commands import invoke
from support.servers import serving

from offload.chat.messages import Delta
from offload.decoding.batching.request import Request, Token
from offload.decoding.batching.reservations import Reservation
from offload.decoding.replies.answer import Update
from offload.serving.apis.completions import Completion
from offload.serving.exchange import MOST_UNSENT_BYTES, Exchange
from offload.serving.protocol import TextBody
from offload.serving.service import Job

ENDLESS = {"logit_bias": {"2": -100}}
FLAGS = ("--dtype", "float32", "--batch-size", 4, "--queue", 16)
QUICK_KEEP_ALIVES = "from offload.serving import exchange; exchange.KEEP_ALIVE_SECONDS = 0.05"
CHAT, HI = "/v1/chat/completions", [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(llama):
    origin = "--allow-origin", "http://localhost:3000/"
    with serving(llama, *FLAGS, *origin, before=QUICK_KEEP_ALIVES) as own:
        yield own


@pytest.fixture(scope="module")
def tokenizer(llama):
    return transformers.AutoTokenizer.from_pretrained(llama)


@pytest.fixture
def expected(reference, tokenizer):
    def generate(text, count, **options):
        ids = tokenizer(text, return_tensors="pt").input_ids
        new = reference.generate(ids, max_new_tokens=count, do_sample=False, **options)
        return tokenizer.decode(new[0, ids.shape[1] :], skip_special_tokens=True)

    return generate


def text_of(stream):
    return "".join(each.choices[0].delta.content or "" for each in stream if each.choices)


def fill_batch(server):
    streams = [server.chat(stream=True, **ENDLESS) for _ in range(4)]
    server.wait_for("offload_running_sequences", 4)
    return streams


def test_chat_and_its_stream(server, expected):
    whole = server.chat("Why?", max_tokens=12)
    assert whole.choices[0].message.content == expected("[user]Why?[assistant]", 12)
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (21, 33)
    assert whole.choices[0].finish_reason == "length"
    usage = {"include_usage": True}
    chunks = [*server.chat("Why?", max_completion_tokens=12, stream=True, stream_options=usage)]
    assert text_of(chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].usage) == ("assistant", whole.usage)
    assert [each.choices[0].finish_reason for each in chunks[-3:-1]] == [None, "length"]
    assert [each.id for each in server.client.models.list()] == [server.model]


def test_content_parts_and_a_developers_message(server, expected):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be"}, {"role": "user", "content": parts}]
    answer = server.chat(messages=messages, max_tokens=6).choices[0].message.content
    assert answer == expected("[system]Be[user]a\nb[assistant]", 6)


def test_completions_of_several_prompts(server, expected, tokenizer):
    texts = [each.text for each in server.complete(["One", "Three"], n=2, echo=True).choices]
    assert texts == [each + expected(each, 8) for each in ("One", "One", "Three", "Three")]
    assert server.complete(tokenizer.encode("One")).choices[0].text == expected("One", 8)
    penalised = server.complete("One", max_tokens=20, extra_body={"repetition_penalty": 1.7})
    assert penalised.choices[0].text == expected("One", 20, repetition_penalty=1.7)


def test_stop_strings(server):
    options = {"temperature": 5, "seed": 1, "max_tokens": 40, **ENDLESS}
    whole = server.chat(**options).choices[0].message.content
    stop, cut = whole[20:23], server.chat(stop=whole[20:23], **options)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == (whole[:20], "stop")
    assert text_of(server.chat(stop=["never", stop], stream=True, **options)) == whole[:20]
    assert text_of(server.chat(stop=whole[-2:] + "x", stream=True, **options)) == whole


def test_a_seed_gives_the_same_text_in_any_batch(server):
    def sample(seed):
        return server.complete(temperature=1, top_p=0.9, seed=seed, max_tokens=20).choices[0].text

    with ThreadPoolExecutor(6) as pool:
        together = [*pool.map(sample, range(6))]
    assert together == [*map(sample, range(6))]
    assert len(set(together)) == 6


def test_penalties_forbid_repeats(server):
    tokens = server.complete(max_tokens=20, frequency_penalty=2, presence_penalty=2, logprobs=0)
    assert len(set(tokens.choices[0].logprobs.tokens)) == tokens.usage.completion_tokens


def test_logprobs_are_the_models(server, reference, tokenizer):
    options = {"max_tokens": 3, "logprobs": True, "top_logprobs": 4}
    content = server.chat(**options).choices[0].logprobs.content
    ids = tokenizer("[user]Hi[assistant]", return_tensors="pt").input_ids
    best = reference(ids).logits[0, -1].log_softmax(-1).topk(4)
    first = content[0].top_logprobs
    assert torch.allclose(torch.tensor([each.logprob for each in first]), best.values, atol=1e-5)
    assert [bytes(each.bytes).decode() for each in first] == [*map(tokenizer.decode, best.indices)]
    chunks = [each.choices[0].logprobs.content for each in server.chat(stream=True, **options)]
    assert [e.token for each in chunks for e in each] == [each.token for each in content]


def test_a_shared_prefix_is_not_computed_again(server, expected):
    server.complete("ab" * 100 + "c")
    second = server.complete("ab" * 100 + "de")
    assert second.usage.prompt_tokens_details.cached_tokens == 200
    assert second.choices[0].text == expected("ab" * 100 + "de", 8)


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"temperature": "hot"}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": True}, 400, "max_tokens"),
        ({"messages": []}, 400, "messages"),
        ({"messages": None}, 400, "messages"),
        ({"messages": [{"role": "king", "content": ""}]}, 400, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            400,
            "messages[0].content",
        ),
        ({"messages": [{"role": "user", "content": "a" * 1024}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, 400, "messages"),
        ({"best_of": 3}, 400, "best_of"),
        ({"mirostat": 2}, 400, "mirostat"),
        ({"stop": [""]}, 400, "stop[0]"),
        ({"logit_bias": {"200": 1}}, 400, "logit_bias"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"reasoning_effort": "huge"}, 400, "reasoning_effort"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "messages"),
        ({"chat_template_kwargs": {"a": "a" * 40_000}}, 400, "chat_template_kwargs"),
        ({"cache_salt": ""}, 400, "cache_salt"),
        ({"model": "org/another"}, 404, "model"),
    ],
)
def test_errors_have_openais_shape(server, fields, status, param):
    reply = server.http.post(CHAT, json={"messages": HI} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (status, param)
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\\ud800"}', b"\xff", b"[" * 9999])
def test_malformed_bodies(server, body):
    reply = server.http.post("/v1/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_the_client_knows_the_errors(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.complete("a" * 2000)
    assert caught.value.code == "context_length_exceeded"
    for prompt in ("", [], [-1], [200]):
        with pytest.raises(openai.BadRequestError):
            server.complete(prompt)
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="not an embedding model"):
        server.client.embeddings.create(model=server.model, input="a")
    assert server.chat(max_tokens=1, user="someone", n=None).usage.completion_tokens == 1


def test_a_body_that_is_too_large(server):
    reply = server.http.post(CHAT, content=(b" " * 10**6 for _ in range(17)))
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "request_too_large")


def test_other_hosts_and_pages_are_refused(server):
    def status(path="/v1/models", method="GET", **headers):
        return server.http.request(method, path, headers=headers).status_code

    assert [status(Host=each) for each in ("localhost:1", "[::1]", "a.example")] == [200, 200, 403]
    assert [status(Origin=each) for each in ("http://localhost:3000", "null")] == [200, 403]
    assert [status(each, Authorization="") for each in ("/health", "/metrics")] == [200, 401]
    asking = {"Authorization": "", "Access-Control-Request-Method": "POST"}
    assert status(CHAT, "OPTIONS", Origin="http://localhost:3000", **asking) == 200
    assert status(CHAT, "OPTIONS", Origin="http://a.example", **asking) == 400


def test_a_full_queue_keep_alives_and_hanging_up(server):
    server.wait_for("offload_running_sequences", 0)
    before, streams = server.metric("offload_answer_tokens_total"), fill_batch(server)
    with server.http.stream("POST", CHAT, json={"messages": HI, "n": 16, "stream": True}) as last:
        lines = last.iter_lines()
        assert next(lines) == ": keep-alive"
        refused = server.http.post(CHAT, json={"messages": HI})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
    for each in streams:
        each.close()
    server.wait_for("offload_running_sequences", 0)
    assert (
        server.metric("offload_waiting_sequences") == server.metric("offload_kv_cache_bytes") == 0
    )
    assert server.metric("offload_answer_tokens_total") - before < 4000


def test_a_stream_ends_when_its_client_is_too_far_behind():
    async def stall():
        exchange, sent, is_read = Exchange(lambda _: None, Mock()), [], asyncio.Event()
        body = TextBody.of({"prompt": "a", "stream": True})
        job = Job([], [request := Request([1], None, None)], Reservation())
        exchange.reply = Completion(body, job, "", None)

        async def send(message):
            await is_read.wait()
            sent.append(message.get("body", b""))

        answering = asyncio.create_task(exchange({}, asyncio.Event().wait, send))
        update = Update(Delta(content="a"), [Token(1)] * 1000)
        for _ in range(MOST_UNSENT_BYTES // update.nbytes + 1):
            assert not request.is_cancelled
            exchange.post(0, update)
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        assert request.is_cancelled
        is_read.set()
        await answering
        return b"".join(sent)

    assert (
        json.loads(asyncio.run(stall()).removeprefix(b"data: "))["error"]["code"] == "slow_reader"
    )


def test_hanging_up_without_a_stream(server):
    before = server.metric("offload_requests_total", status="499")
    with pytest.raises(openai.APITimeoutError):
        server.chat(timeout=0.2, n=8, **ENDLESS)
    server.wait_for("offload_running_sequences", 0)
    assert server.metric("offload_requests_total", status="499") == before + 1


def test_a_port_in_use_is_found_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = invoke("serve", "no/model", "--port", taken.getsockname()[1])
    assert (outcome.status, "in use" in outcome.err) == (1, True)


def test_sigterm_drains(server):
    """The last, since it ends the server."""
    stream = server.chat(
        stream=True, max_tokens=600, stream_options={"include_usage": True}, **ENDLESS
    )
    server.process.send_signal(signal.SIGTERM)
    assert json.loads([*stream][-1].usage.to_json())["completion_tokens"] == 600
    assert server.process.wait(20) == 0
