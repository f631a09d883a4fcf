"""Reads a file of prompts ahead of time, so that every caller finds them as prefixes."""

from pathlib import Path

from offload.base.errors import BudgetError, UsageError
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.reuse import public_scope
from offload.decoding.replies.answer import Update
from offload.serving.errors import RequestError
from offload.serving.prompt_rows import PromptFile, PromptRow
from offload.serving.protocol import Body, ChatBody, TextBody
from offload.serving.service import Service


def prefill(path: Path, service: Service, batcher: Batcher) -> int:
    """Returns the number of rows. Raises UsageError for the first that cannot be read."""
    count = 0
    for count, row in enumerate(PromptFile(path), 1):  # noqa: B007  It is returned.
        try:
            _read(row, service, batcher)
        except (RequestError, UsageError, BudgetError) as error:
            raise UsageError(f"{path}, {row.row.place}: {error}") from None
    return count


def _read(row: PromptRow, service: Service, batcher: Batcher) -> None:
    asked, updates = row.request() | {"n": 1}, list[Update]()
    model = asked.pop("model", None)
    if service.adapters:
        service = service.for_model(str(model) if model else None, service.names)
    body: Body = ChatBody.of(asked) if "messages" in asked else TextBody.of(asked)
    job = service.prepare(body, lambda _, update: updates.append(update), row.is_lone_prompt)
    for request in job.requests:
        request.scope, request.most_tokens = public_scope(request.scope), 1
        batcher.submit(request)
    with batcher.running():
        while batcher.is_busy:
            batcher.step()
    for update in updates:
        if update.ending and update.ending.error:
            raise update.ending.error
