"""Answers the rows of a file, many at a time."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from offload.decoding.batching.batcher import MOST_SEQUENCES, Batcher
from offload.decoding.replies.answer import Update
from offload.serving.errors import RequestError
from offload.serving.protocol import ChatBody, read_object
from offload.serving.row_files import Answers, Line
from offload.serving.service import Service
from offload.serving.shapes import Reply

_SYNC_SECONDS = 5
_NOT_FOR_A_ROW = ("model", "stream", "stream_options")


class _Row:
    def __init__(self, line: Line, answers: Answers) -> None:
        self._line, self._answers, self._names = line, answers, dict[str, Any]()

    def start(self, service: Service, batcher: Batcher) -> None:
        try:
            given = read_object(self._line.data)
            self._names = {name: given[name] for name in ("id", "custom_id") if name in given}
            body = _body_of(given, service.defaults.sampling.seed, self._line.number)
            job = service.prepare(body, self._take)
        except Exception as error:  # whatever it is, the other rows go on
            return self._write(RequestError.of(error).body)
        self._reply = Reply(body, job, "", service.tokenizer)
        return batcher.submit(job.requests[0])

    def _take(self, index: int, update: Update) -> None:
        try:
            self._reply.take(index, update)
        except RequestError as error:
            self._write(error.body)
        else:
            if self._reply.is_done:
                self._write(_fields_of(self._reply.whole()))
        if update.ending:
            del self._reply  # which refers to this in turn

    def _write(self, fields: dict[str, Any]) -> None:
        self._answers.add(self._line, self._names | fields)


def _body_of(given: dict[str, Any], seed: int | None, number: int) -> ChatBody:
    """Other columns of a data set are left alone."""
    own = {key: e for key, e in given.items() if ChatBody.takes(key) and key not in _NOT_FOR_A_ROW}
    if own.get("messages") is None:
        if not isinstance(prompt := given.get("prompt"), str | list):
            raise RequestError(400, "A row needs `prompt`, as text, or `messages`.", "prompt")
        if isinstance(prompt, str) and not prompt.strip():
            raise RequestError(400, "The prompt is empty.", "prompt")
        own["messages"] = (
            prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        )
    if own.get("seed") is None and seed is not None:
        own["seed"] = seed + number
    if (body := ChatBody.of(own)).n > 1:
        raise RequestError(400, "A row has one answer. Repeat it for more.", "n")
    return body


def _fields_of(reply: dict[str, Any]) -> dict[str, Any]:
    (choice,) = reply["choices"]
    message = choice["message"]
    fields = {"text": message["content"] or "", "finish_reason": choice["finish_reason"]}
    fields |= {key: message[key] for key in ("reasoning_content", "tool_calls") if key in message}
    fields |= {"logprobs": choice["logprobs"]["content"]} if choice["logprobs"] else {}
    return fields | {"usage": reply["usage"]}


def answer_rows(
    lines: Iterator[Line],
    answers: Answers,
    service: Service,
    batcher: Batcher,
    signals: Sequence[int],
    after_step: Callable[[], object],
) -> None:
    """Those that have no answer yet, until a signal comes."""
    left, synced = (each for each in lines if each not in answers), time.monotonic()
    with batcher.running():
        while not signals:
            while len(batcher.waiting) < MOST_SEQUENCES // 4 and (line := next(left, None)):
                _Row(line, answers).start(service, batcher)
            if not batcher.is_busy:
                return
            batcher.step()
            after_step()
            if time.monotonic() - synced > _SYNC_SECONDS:
                answers.sync()
                synced = time.monotonic()
