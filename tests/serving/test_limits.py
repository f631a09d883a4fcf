"""A real server under a small budget stays within it, and stays up, whatever it is sent."""

import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import transformers
from support.servers import KEY, peak_bytes, serving
from support.tiny import write_tiny, write_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from offload.base.sizes import MB, parse_size
from offload.serving import bodies
from offload.serving.errors import RequestError

CHAT, TEXT, HI = "/v1/chat/completions", "/v1/completions", [{"role": "user", "content": "Hi"}]
OTHER_KEY = "another key"
# A fault in admitting one prompt, and a socket that is soon full.
FAULTS = """
from offload.decoding.batching.reuse import Reuse
from offload.serving import connections, exchange
connections.CLOSING_STALL_SECONDS, exchange.MOST_UNSENT_BYTES = 0.2, 10**9
start = Reuse.start
def failing(self, request, running):
    if request.ids == [7, 7, 7]:
        raise MemoryError("a fault")
    start(self, request, running)
Reuse.start = failing
import socket
made = connections.Connection.connection_made
def with_small_buffer(self, transport):
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    made(self, transport)
connections.Connection.connection_made = with_small_buffer
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    write_tiny(folder, max_position_embeddings=100_000)
    write_tokenizer(folder)
    keys = "--api-key", KEY, "--api-key", OTHER_KEY
    with serving(folder, "--ram", "650MB", "--dtype", "float32", *keys, before=FAULTS) as own:
        yield own


def require_sound(server):
    assert server.complete().usage.completion_tokens
    assert peak_bytes(server) <= 650 * MB
    server.wait_for("offload_request_bytes", 0)


def test_keys_and_salts_keep_prefixes_apart(server):
    def cached(key, **fields):
        reply = server.client.with_options(api_key=key).completions.create(
            model=server.model, prompt="ab" * 50, max_tokens=1, extra_body=fields
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    askers = [(KEY, {}), (OTHER_KEY, {}), (KEY, {"cache_salt": "a"}), (KEY, {"cache_salt": "b"})]
    assert [cached(key, **fields) for key, fields in askers * 2] == [0] * 4 + [99] * 4
    with pytest.raises(openai.AuthenticationError):
        cached("another")


@pytest.mark.parametrize(
    ("path", "make", "code"),
    [
        (TEXT, lambda: {"prompt": [100] * 2_000_000}, "context_length_exceeded"),
        (TEXT, lambda: {"prompt": "a" * 2_000_000}, "context_length_exceeded"),
        (TEXT, lambda: {"prompt": [[0.5] * 400_000]}, "invalid_type"),
        (TEXT, lambda: {"prompt": "a", "metadata": [[]] * 3_000_000}, "request_too_large"),
        (TEXT, lambda: {"prompt": [1] * 99_000, "n": 128}, "memory_budget_exceeded"),
        (TEXT, lambda: dict.fromkeys(map(str, range(100_000)), 1), "unknown_parameter"),
        (
            CHAT,
            lambda: {"messages": [{"role": "user", "content": "🦜" + "a" * 15_000_000}]},
            "memory_budget_exceeded",
        ),
    ],
)
def test_a_costly_body_is_refused_within_the_budget(server, path, make, code):
    assert server.http.post(path, json=make()).json()["error"]["code"] == code
    require_sound(server)


def test_many_large_bodies_at_once(server):
    body = json.dumps({"prompt": "a", "max_tokens": 1, "user": "a" * 4 * MB})
    with ThreadPoolExecutor(30) as pool:
        statuses = {
            *pool.map(lambda _: server.http.post(TEXT, content=body).status_code, range(30))
        }
    assert {200} <= statuses <= {200, 429}
    require_sound(server)


def test_a_fault_outside_a_pass_ends_only_its_request(server):
    with pytest.raises(openai.InternalServerError, match="A step failed with MemoryError"):
        server.complete([7, 7, 7])
    require_sound(server)


def test_a_long_reply_comes_whole_in_parts(server):
    reply = server.chat(n=2, max_tokens=60, logprobs=True, top_logprobs=20, logit_bias={"2": -100})
    content = [each for choice in reply.choices for each in choice.logprobs.content]
    assert [len(each.top_logprobs) for each in content] == [20] * 120
    require_sound(server)


def test_a_stalled_reader_does_not_block_sigterm(server):
    """The last with the server, since it ends it. The answer would go on for 100,000 tokens."""
    body = {"messages": HI, "stream": True, "logprobs": True, "top_logprobs": 20}
    body = json.dumps(body | {"logit_bias": {"2": -100}})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        server.wait_for("offload_running_sequences", 1)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("slice_bytes", [1, 2, 7, 1000])
def test_marks_within_strings_are_not_counted(monkeypatch, slice_bytes):
    def cost(value):
        counter, data = (
            bodies.BodyCounter(is_rendered=True, context=None),
            json.dumps(value).encode(),
        )
        for start in range(0, len(data), slice_bytes):
            counter.add(data[start : start + slice_bytes])
        return counter.cost

    monkeypatch.setattr(bodies, "MOST_STRUCTURES", 5)
    odd = '[{\\":,\\\\"[[\\'
    plain = "a" * (len(json.dumps(odd)) - 2)
    assert cost({odd: [odd, {"b": 1}]}) == cost({plain: [plain, {"b": 1}]})
    with pytest.raises(RequestError, match="may have"):
        cost({odd: [odd, {"b": []}]})


@pytest.mark.parametrize("slice_bytes", [1, 5, 1000])
def test_tokens_are_counted_as_they_arrive(slice_bytes):
    def count(length):
        counter = bodies.BodyCounter(is_rendered=False, context=20)
        data = json.dumps({"prompt": [31] * length, "stop": [*"abc"] * 9}).encode()
        for start in range(0, len(data), slice_bytes):
            counter.add(data[start : start + slice_bytes])

    for length in (1, 19):
        count(length)
    with pytest.raises(RequestError, match="20 tokens"):
        count(20)


@pytest.mark.slow
def test_a_large_vocabulary_is_refused_with_a_budget_that_works(tmp_path):
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"w{i}" for i in range(262_000))]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    write_tiny(tmp_path, vocab_size=len(names))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    asked = {"extra_body": {"response_format": {"type": "json_object"}}}

    def named(text):
        return parse_size(re.search(r"at least ([\d.]+ \w+)", text)[1], "ram")

    command = [sys.executable, "-c", "from offload.cli.main import main; main()", "serve", tmp_path]
    refusal = subprocess.run([*command, "--port", "0", "--ram", "300MB"], capture_output=True)
    with serving(tmp_path, "--ram", f"{named(refusal.stderr.decode()) // MB + 5}MB") as tight:
        with pytest.raises(openai.BadRequestError, match="follows a schema needs") as caught:
            tight.complete(**asked)
        assert tight.complete().usage.completion_tokens
    budget = named(str(caught.value))
    with serving(tmp_path, "--ram", f"{budget // MB}MB") as roomy:
        assert roomy.complete(**asked).choices[0].text.startswith("{")
        (worker,) = psutil.Process(roomy.process.pid).children()
        assert peak_bytes(roomy) + worker.memory_info().rss <= budget
