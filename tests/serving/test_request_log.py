"""The lines that a real server process logs."""

import fcntl
import os
import re
import subprocess
import time

import pytest
from support.servers import KEY, serving

from offload.decoding.batching.request import Request
from offload.serving.reply import Usage
from offload.serving.request_log import LogEntry

SECRET = "Swordfish"
ANSWERED = (
    r"200 in \S+ s, prompt (\d+) \((\d+) cached\), first token \S+ s, answer (\d+) at \S+ t.*"
)
CHAT = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def logging_server(llama, tmp_path_factory):
    """The server, and a function that waits for its next line and returns it without the time."""
    path = tmp_path_factory.mktemp("log") / "stderr"
    with path.open("wb") as log, serving(llama, stderr=log) as server, path.open("rb") as lines:
        lines.read()

        def next_line():
            deadline, line = time.monotonic() + 20, b""
            while not line.endswith(b"\n"):
                assert time.monotonic() < deadline
                line += lines.readline() or time.sleep(0.01) or b""
            return re.fullmatch(r"\d\d:\d\d:\d\d ([ -~]*)\n", line.decode())[1]

        yield server, next_line
    assert not re.search(f"{SECRET}|{KEY}", path.read_text())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": SECRET, "max_output_tokens": 6, "temperature": 0}),
    ],
)
def test_each_api_logs_its_tokens(logging_server, path, body, stream):
    server, next_line = logging_server
    server.http.post(path, json=body | {"stream": stream}).raise_for_status()
    prompt, _, answer = re.fullmatch(f"POST {path} {ANSWERED}", next_line()).groups()
    assert (int(prompt), int(answer)) == (len(f"[user]{SECRET}[assistant]"), 6)


def test_cached_tokens_are_those_of_the_reply(logging_server):
    server, next_line = logging_server
    for ending, cached in (("c", 0), ("de", 200)):
        usage = server.complete("ab" * 100 + ending).usage
        logged = re.fullmatch(f"POST /v1/completions {ANSWERED}", next_line()).groups()
        assert usage.prompt_tokens_details.cached_tokens == cached
        assert [*map(int, logged)] == [usage.prompt_tokens, cached, usage.completion_tokens]


@pytest.mark.parametrize(
    ("method", "path", "options", "start"),
    [
        (
            "GET",
            "/status",
            {"headers": {"Authorization": SECRET}},
            "GET /status 401 invalid_api_key",
        ),
        ("GET", "/", {"headers": {"Host": SECRET}}, "GET / 403 host_not_allowed"),
        ("GET", "/health", {"headers": {"Origin": SECRET}}, "GET /health 403 origin_not_allowed"),
        ("GET", f"/v1/models/{SECRET}?key={KEY}", {}, "GET /v1/models/* 404 model_not_found"),
        ("POST", "/v1/v1/messages", {}, "POST /v1/v1/messages 404"),
        ("GET", f"/%1b[2J%0a{KEY}%c2%9b/v1", {}, "GET /*/v1 404"),
        (SECRET, "/", {}, "* / 405"),
        ("POST", "/v1/messages", {"json": CHAT | {SECRET: SECRET}}, "POST /v1/messages 400"),
        ("POST", "/v1/completions", {"content": SECRET}, "POST /v1/completions 400"),
    ],
)
def test_a_refusal_is_logged_without_the_clients_words(
    logging_server, method, path, options, start
):
    server, next_line = logging_server
    server.http.request(method, path, **options)
    assert re.fullmatch(rf"{re.escape(start)}( [a-z_]+)? in \d+\.\d\d s", next_line())


def test_polls_are_left_out_and_a_hang_up_is_not(logging_server):
    server, next_line = logging_server
    for path in ("/health", "/metrics", "/status"):
        server.http.get(path).raise_for_status()
    with server.chat(stream=True, n=8, logit_bias={"2": -100}) as stream:
        next(stream)
    assert re.fullmatch(r"POST /v1/chat/completions 499 in .*, answer \d+.*", next_line())


# Reading a request fails, or a step, or the writing of a reply, as its parameters say.
FAULTY = """
from offload.decoding.batching.batcher import Batcher
from offload.serving.apis.completions import Completion
from offload.serving.service import Service

def fail(owner, name, is_due):
    own = getattr(owner, name)
    def failing(self, *given, **named):
        if is_due(self, *given):
            try:
                {}["Sword" + "fish"]
            except KeyError as error:
                raise ValueError(repr(error)) from error
        return own(self, *given, **named)
    setattr(owner, name, failing)

fail(Service, "prepare", lambda _, body, send: body.seed == 1)
fail(Batcher, "step", lambda self: any(each.most_tokens == 2 for each in self.waiting.copy()))
fail(Completion, "whole", lambda self: self.body.seed == 3)
"""


@pytest.fixture(scope="module")
def piped_server(llama):
    """A server whose stderr is a small pipe, and a function that empties that."""
    with serving(llama, before=FAULTY, stderr=subprocess.PIPE) as server:
        pipe = server.process.stderr.fileno()
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 32_768)
        os.set_blocking(pipe, False)

        def read_until(text):
            deadline, log = time.monotonic() + 20, b""
            while text.encode() not in log:
                assert time.monotonic() < deadline, log
                log += server.process.stderr.read() or time.sleep(0.01) or b""
            return log.decode()

        yield server, read_until


@pytest.mark.parametrize("fault", [{"seed": 1}, {"max_tokens": 2}, {"seed": 3}])
def test_a_traceback_has_its_frames_and_no_message(piped_server, fault):
    server, read_until = piped_server
    reply = server.http.post("/v1/chat/completions", json=CHAT | fault)
    log = read_until("ValueError (")
    assert (reply.status_code, "in failing" in log, "KeyError (" in log) == (500, True, True)
    assert SECRET not in log
    if "max_tokens" in fault:  # A step's failure reaches other callers too.
        assert SECRET not in reply.text


def test_a_full_pipe_costs_only_lines(piped_server):
    server, read_until = piped_server
    server.http.get("/v1")
    read_until("GET /v1 404")
    path = "/completions" * 6
    for _ in range(500):
        assert server.http.get(path, timeout=10).status_code == 404
    server.http.get("/health")  # It is answered after the last line has been dropped.
    log = read_until(path)
    server.http.get("/v1")
    log += read_until("GET /v1 404")
    dropped = int(re.search(r"(\d+) lines were dropped", log)[1])
    assert dropped == 500 - log.count(path) > 0


def test_the_speed_leaves_out_the_prompts_time():
    entry = LogEntry(began=10.0)
    times = [(13.0, 14.0), (13.5, 15.0)]
    requests = [Request([], None, None, first_token_time=a, last_token_time=b) for a, b in times]
    entry.note_answers(200, Usage(100, 64, 12), requests)
    expected = "prompt 100 (64 cached), first token 3.00 s, answer 12 at 5.00 tokens/s"
    assert entry.describe(now=15.5) == f"200 in 5.50 s, {expected}"
