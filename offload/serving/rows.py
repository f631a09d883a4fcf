"""Answers the rows of a file, many at a time."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from offload.base.errors import BudgetError, CheckpointError, OffloadError
from offload.base.sizes import MB
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.request import Request
from offload.decoding.batching.reservations import Reservation
from offload.decoding.batching.scheduling import MOST_SEQUENCES
from offload.decoding.replies.answer import Update
from offload.serving.apis.completions import Completion
from offload.serving.errors import RequestError
from offload.serving.json_writing import json_pieces
from offload.serving.prompt_rows import PromptRow, ValueSize
from offload.serving.protocol import Body, ChatBody, TextBody
from offload.serving.row_files import Answers
from offload.serving.row_spool import RowEntry
from offload.serving.service import Service

_SYNC_SECONDS = 5
_MOST_WAITING, _MOST_WAITING_BYTES = MOST_SEQUENCES // 4, 8 * MB
# A request is held as it was checked and as it was rendered, and passes through more forms.
_KEPT_COPIES, _PASSING_COPIES = 2, 5
_PURPOSE = "This row"


class _Row:
    """A row that is being answered. It holds only what the answer needs of the prompt's row."""

    reply: Completion

    def __init__(self, number: int, memory: Reservation) -> None:
        self.number, self.memory = number, memory
        self.place, self.names = f"line {number}", dict[str, Any]()
        self.request: Request | None = None


class _Rows:
    def __init__(self, answers: Answers, service: Service, batcher: Batcher) -> None:
        self._answers, self._service, self._batcher = answers, service, batcher
        self._running: dict[Request, _Row] = {}
        self.fatal: Exception | None = None  # an error after which no row can be answered

    @property
    def wants_more(self) -> bool:
        waiting = self._batcher.waiting
        held = sum(self._running[each].memory.nbytes for each in waiting)
        return len(waiting) < _MOST_WAITING and held < _MOST_WAITING_BYTES

    def start(self, number: int, entry: RowEntry) -> None:
        row = _Row(number, Reservation(self._batcher.memory))
        try:
            with row.memory.borrowing(entry.reading_bytes, _PURPOSE):
                request = self._prepare(row, self._answers.prompts.read(entry))
        except Exception as error:  # Whatever it is, the other rows go on.
            return self._write(row, RequestError.of(error).body)
        row.request = request
        self._running[request] = row
        return self._batcher.submit(request)

    def _prepare(self, row: _Row, prompt: PromptRow) -> Request:
        row.place, row.names = prompt.row.place, prompt.names
        asked = prompt.request()
        service, model = self._service, asked.pop("model", None)
        if service.adapters:  # Otherwise it may say which model a data set or a batch was made for.
            service = service.for_model(model and str(model), service.names)
        size = ValueSize.of(asked).nbytes
        row.memory.grow(_KEPT_COPIES * size + ValueSize.of(row.names).nbytes, _PURPOSE)
        if asked.get("seed") is None and (seed := self._service.defaults.sampling.seed) is not None:
            asked["seed"] = seed + row.number
        with row.memory.borrowing(_PASSING_COPIES * size, _PURPOSE):
            body: Body = ChatBody.of(asked) if "messages" in asked else TextBody.of(asked)
            send = partial(self._take, row)
            job = service.prepare(body, send, prompt.is_lone_prompt, memory=row.memory)
        if len(job.requests) > 1:
            raise RequestError(400, "A row has one answer. Repeat it for more.", "n")
        row.reply = Completion(body, job, "", service.tokenizer)
        return job.requests[0]

    def _take(self, row: _Row, index: int, update: Update) -> None:
        if row.request not in self._running:
            return
        if not (ending := update.ending):
            row.reply.take(index, update)
            return
        try:
            fields = _fields_of(row.reply, index, update)
        except Exception as error:
            fields = RequestError.of(error).body
        del self._running[row.request], row.reply
        row.request = None  # It refers to the row in turn, and both hold the reservation.
        if isinstance(ending.error, CheckpointError):
            self.fatal = self.fatal or ending.error
        else:
            self._write(row, fields)

    def _write(self, row: _Row, fields: dict[str, Any]) -> None:
        try:
            if not self.fatal:  # No row may follow one that was written in part.
                self._answers.add(row.number, row.place, row.names | fields)
        except OSError as error:
            self.fatal = OffloadError(f"The answers cannot be written: {error.strerror}.")


def _fields_of(reply: Completion, index: int, last: Update) -> dict[str, Any]:
    reply.take(index, last)
    if last.ending and last.ending.reason == "budget":  # Another budget gives another answer.
        raise last.ending.error or BudgetError("The budget cannot hold all of this answer.")
    whole = reply.whole()
    (choice,) = whole["choices"]
    message = choice.get("message") or {"content": choice["text"]}
    fields = {"text": message["content"] or "", "finish_reason": choice["finish_reason"]}
    fields |= {key: message[key] for key in ("reasoning_content", "tool_calls") if key in message}
    if logprobs := choice["logprobs"]:
        fields["logprobs"] = json_pieces(logprobs.get("content", logprobs))
    return fields | {"usage": whole["usage"]}


def answer_rows(
    answers: Answers,
    service: Service,
    batcher: Batcher,
    signals: Sequence[int],
    after_step: Callable[[], object],
) -> None:
    """Answers the rows that have no answer yet, until a signal comes. Raises CheckpointError as
    soon as the model's files cannot be read, since every other row would fail too."""
    rows = _Rows(answers, service, batcher)
    left = answers.unanswered()
    synced = time.monotonic()
    with batcher.running():
        while not signals:
            if rows.wants_more and (found := next(left, None)):
                rows.start(*found)
            elif batcher.is_busy:
                batcher.step()
                after_step()
            else:
                return
            if rows.fatal:
                raise rows.fatal
            if time.monotonic() - synced > _SYNC_SECONDS:
                answers.sync()
                synced = time.monotonic()
