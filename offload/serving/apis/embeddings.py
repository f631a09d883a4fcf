"""OpenAI's /v1/embeddings: its request, the service that reads it, and its reply."""

import base64
from collections.abc import Callable, Hashable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch.nn.functional import normalize

from offload.base.errors import BudgetError, UsageError
from offload.chat.messages import Delta
from offload.chat.template import ChatTemplate, Prompt
from offload.decoding.batching.embedding import EmbeddingRequest
from offload.decoding.batching.request import Ending, Request
from offload.decoding.batching.reservations import RequestMemory, Reservation
from offload.decoding.replies.answer import Update
from offload.loading.pooling import Pooling
from offload.serving.errors import RequestError
from offload.serving.json_writing import Json
from offload.serving.protocol import Body, Prompts, listed_prompts
from offload.serving.reply import Reply
from offload.serving.service import Defaults, Job, Service

_MOST_INPUTS = 2048
_TEXT_BYTES, _TOKEN_BYTES = 2000, 80  # what a waiting text holds beside its vector


class EmbeddingBody(Body):
    """A request to /v1/embeddings."""

    source = "input"
    is_embedded = True
    other_names: ClassVar = {}

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    truncate: bool = False  # whether a text that is too long is cut, rather than refused

    @property
    def likeliest(self) -> None:
        return None

    @classmethod
    def _checked(cls, own: Json) -> Any:
        if sampling := own.keys() & Body.model_fields.keys() - {"model"}:
            raise RequestError.of_unknown(min(sampling))
        return super()._checked(own)


class _Notifier:
    """Passes on the end of a text's pass, as an answer's last update."""

    def __init__(self, send: Callable[[Update], object]) -> None:
        self._send = send

    def end(self, ending: Ending) -> None:
        self._send(Update(Delta(), [], ending))


class EmbeddingService(Service):
    """Turns request bodies into texts for an `Embedder`."""

    embeds = True

    def __init__(
        self, model: Any, template: ChatTemplate, pooling: Pooling, memory: RequestMemory
    ) -> None:
        super().__init__(model, template, Defaults(), memory)
        self._pooling = pooling
        self._dimensions = len(pooling(torch.ones(1, model.config.get_text_config().hidden_size)))

    def prepare(
        self,
        body: Body,
        send: Callable[[int, Update], object],
        is_lone_prompt: bool = False,
        caller: Hashable = None,
        memory: Reservation | None = None,
    ) -> Job:
        if not isinstance(body, EmbeddingBody):
            return super().prepare(body, send, is_lone_prompt, caller, memory)
        if (body.dimensions or 0) > self._dimensions:
            message = f"This model's vectors have {self._dimensions} dimensions."
            raise RequestError(400, message, "dimensions")
        if len(inputs := listed_prompts(body.input)) > _MOST_INPUTS:
            raise RequestError(400, f"A request may have {_MOST_INPUTS} inputs.", body.source)
        job = Job([], [], memory or Reservation(self._memory))
        for index, given in enumerate(inputs):
            try:
                with self.template.encoder.borrowing_from(job.memory.borrowing):
                    prompt = self._read(given, body)
                nbytes = _TEXT_BYTES + _TOKEN_BYTES * len(prompt.ids) + 4 * self._dimensions
                job.memory.grow(nbytes, "This request")
            except (UsageError, BudgetError) as error:
                raise RequestError.of(error, body.source) from None
            notifier: Any = _Notifier(partial(send, index))
            job.prompts.append(prompt)
            job.requests.append(EmbeddingRequest(prompt.ids, 0, notifier, memory=job.memory))
        return job

    def _read(self, given: str | list[int], body: EmbeddingBody) -> Prompt:
        context, encoder = self.context, self.template.encoder
        assert context
        if not given:
            raise UsageError("An input is empty.")
        # Without `truncate`, one token more is enough to show that a text is too long.
        most = context if body.truncate else context + 1
        if isinstance(given, str):
            ids = encoder.encode_cut(self._pooling.prepare(given), most)
        else:
            ids = given[:most]
        if len(ids) > context:
            message = f'An input has more than {context} tokens. Split it, or set "truncate".'
            raise RequestError(400, message, body.source, "context_length_exceeded")
        self._check_tokens(ids, body.source)
        return self.template.token_prompt(ids)


class Embeddings(Reply):
    """The vectors of a request's texts."""

    body: EmbeddingBody

    def whole(self) -> Json:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encoded(request)}
            for index, request in enumerate(self.job.requests)
        )
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.usage.prompt_tokens)
        return {"object": "list", "model": self.model, "data": data, "usage": usage}

    def _encoded(self, request: Request) -> str | list[float]:
        assert isinstance(request, EmbeddingRequest)
        assert request.vector is not None
        vector = request.vector
        if (wanted := self.body.dimensions) and wanted < len(vector):  # It keeps its length.
            vector = normalize(vector[:wanted], dim=0) * vector.norm()
        if self.body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
