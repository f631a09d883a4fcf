"""Plays a coding agent's conversation to a server, and counts the prompt tokens that it computes.

python -m benchmarks.serving.agent turns MODEL.gguf --text FILE --llama-server PATH
python -m benchmarks.serving.agent restart MODEL.gguf --text FILE

The conversation grows to 16,000 tokens in 20 turns. The chat template opens each answer with
reasoning, and drops that from the history. Both servers get the same file and the same messages.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx

import offload
from benchmarks.common.targets import target

TURNS, REASONING_TOKENS, MOST_RECOMPUTED = 20, 24, 256
SYSTEM_TURNS = 3  # The system prompt is as long as this many turns.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)

Messages = list[dict[str, str]]


class Turn(NamedTuple):
    """What a server reported of one request."""

    prompt_tokens: int
    computed_tokens: int
    text: str
    first_token_seconds: float


def script(options: Any) -> list[Messages]:
    """Returns the messages of each turn's request."""
    tokenizer = offload.load_tokenizer(options.model)
    ids = iter(tokenizer(options.text.read_text(), verbose=False)["input_ids"])

    def message(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": tokenizer.decode([next(ids) for _ in range(tokens)])}

    each = options.tokens // (TURNS + SYSTEM_TURNS)
    history, requests = [message("system", SYSTEM_TURNS * each)], []
    for _ in range(TURNS):
        history.append(message("user", each - each // 8))
        requests.append(history.copy())
        history.append(message("assistant", each // 8))
    return requests


def ask(client: httpx.Client, messages: Messages) -> Turn:
    body = {"model": "agent", "messages": messages, "max_tokens": REASONING_TOKENS}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    start, first, text, usage = time.perf_counter(), None, "", {}
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            chunk = json.loads(line[6:]) if line.startswith("data: {") else {}
            if "error" in chunk:
                sys.exit(f"The server failed: {chunk['error']}")
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices", ()):
                text += choice["delta"].get("reasoning_content") or ""
                text += choice["delta"].get("content") or ""
                if first is None and (text or choice["finish_reason"]):
                    first = time.perf_counter() - start
    computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return Turn(usage["prompt_tokens"], computed, text, first)


@contextmanager
def serving(*command: object) -> Iterator[httpx.Client]:
    """Starts a server on a free port, and yields a client once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # llama-server may close a connection that the client has kept for its next request.
    url, headers = f"http://127.0.0.1:{port}", {"Connection": "close"}
    client = httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False)
    with subprocess.Popen([*map(str, command), "--port", str(port)]) as server, client:
        try:
            while not is_ready(client):
                if server.poll() is not None:
                    sys.exit(f"{command[0]} ended with status {server.returncode}.")
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()


def is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def offload_command(options: Any) -> list[object]:
    flags = "--alias", "agent", "--gpu", 0, "--chat-template", options.template, *options.flags
    return [sys.executable, "-m", "offload", "serve", options.model, *flags]


def llama_command(options: Any) -> list[object]:
    flags = ["--jinja", "--chat-template-file", options.template, "--log-disable"]
    flags += ["-c", options.tokens * 9 // 8, *options.peer_flags]
    return [options.llama_server, "-m", options.model, *flags]


def play(name: str, command: list[object], requests: list[Messages]) -> int:
    """Prints each turn's counts, and returns the most that one computed beyond its new tokens."""
    before, total, surplus = 0, 0, []
    with serving(*command) as client:
        for number, messages in enumerate(requests, 1):
            turn = ask(client, messages)
            new, computed = turn.prompt_tokens - before, turn.computed_tokens
            print(f"{name}, turn {number}: {new} new tokens, {computed} computed", flush=True)
            before, total = turn.prompt_tokens, total + computed
            surplus.append(computed - new)
    print(f"{name}: {before} tokens, {total} computed, at most {max(surplus)} extra in a turn")
    return max(surplus)


def turns(options: Any) -> None:
    requests = script(options)
    if options.only != "llama-server":
        surplus = play("offload", offload_command(options), requests)
        target("the most tokens of a turn beyond its new ones", surplus, 0, MOST_RECOMPUTED)
    if options.llama_server and options.only != "offload":
        play("llama-server", llama_command(options), requests)


def restart(options: Any) -> None:
    """Sends the last turn to a server with an empty prompt cache, and again after a restart."""
    last, done = script(options)[-1], []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for name in ("cold", "after a restart"):
            flags = "--dtype", "float32", "--prompt-cache", folder
            with serving(*offload_command(options), *flags) as client:
                done.append(ask(client, last))
            print(f"{name}: {done[-1]}", flush=True)
        print(f"The cache has {sum(e.stat().st_size for e in Path(folder).rglob('*'))} bytes.")
    cold, warm = done
    target("first token, cold / restarted", cold.first_token_seconds / warm.first_token_seconds, 20)
    target("the same text", bool(cold.text) and cold.text == warm.text, 1)


def main() -> None:
    settings = {each.__name__: each for each in (turns, restart)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("setting", choices=settings)
    parser.add_argument("model", help="a GGUF with ChatML's tokens and a long enough context")
    parser.add_argument("--text", type=Path, required=True, help="with enough tokens")
    parser.add_argument("--tokens", type=int, default=16000, help="of the last turn, roughly")
    parser.add_argument("--llama-server", help="for `turns`: the path of any llama-server")
    parser.add_argument("--only", choices=("offload", "llama-server"), help="for `turns`")
    parser.add_argument("--folder", default=".", help="for `restart`: where the cache is made")
    parser.add_argument("--flags", type=str.split, default=[], help="more for offload")
    parser.add_argument("--peer-flags", type=str.split, default=[], help="more for llama-server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.template = Path(folder, "template.jinja")
        options.template.write_text(TEMPLATE)
        settings[options.setting](options)


if __name__ == "__main__":
    main()
