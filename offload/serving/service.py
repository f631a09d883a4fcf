"""Checks what a request asks for against the model, and makes the batch's requests of it."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from offload.base.errors import BudgetError, UsageError
from offload.chat.messages import INSTRUCTION_ROLES
from offload.chat.reply_stream import ReplyStream
from offload.chat.sampling import GenerationSettings, Sampling
from offload.chat.template import ChatTemplate, Prompt
from offload.chat.tokenizing import TooLongError
from offload.decoding.batching.request import Request
from offload.decoding.batching.reservations import RequestMemory, Reservation
from offload.decoding.replies.answer import Answer, CallConstraints, Update
from offload.decoding.replies.choosing import Sampler
from offload.decoding.replies.grammar import Grammars, Schema
from offload.serving.errors import RequestError
from offload.serving.protocol import MOST_CHOICES, Body, ChatBody, Function, Tool, listed_prompts

_CHOICE_BYTES = 24_000  # for a choice's random generator, processors and readers
_PROMPT_TOKEN_BYTES = 64  # for a token's id and its part of the rendered text
_CHOICE_TOKEN_BYTES = 40  # Each choice has the prompt's ids in a list, a tensor and its draft.
# This stands for a tool's image. A refusal would end an agent's whole session, since every later
# request has the same result in it.
_UNSEEN = "[An image, which you cannot see.]"
_ONLY_EMBEDS = "This is an embedding model, which writes no text. Use /v1/embeddings."
_DOES_NOT_EMBED = "This is not an embedding model, which would have a modules.json."


@dataclass(frozen=True)
class Defaults:
    """The command's settings, which apply where a request leaves them out."""

    sampling: Sampling = field(default_factory=lambda: Sampling(None))
    system: str | None = None
    is_raw: bool = False


class Job(NamedTuple):
    """The prompts, sequences and reserved memory of one HTTP request or one row."""

    prompts: list[Prompt]
    requests: list[Request]  # one for each choice
    memory: Reservation


class ServedAdapter(NamedTuple):
    """An adapter that requests choose by its name."""

    name: str
    digest: str  # of its files, so that no stored prefix outlives a change to them


class Service:
    """Turns request bodies into sequences for the batch, for both `serve` and `run --prompts`."""

    embeds = False  # whether the model gives vectors, rather than text

    def __init__(
        self,
        model: Any,
        template: ChatTemplate,
        defaults: Defaults,
        memory: RequestMemory | None = None,
        names: Sequence[str] = (),
        adapters: Mapping[str, "Service"] | None = None,
        adapter: ServedAdapter | None = None,
    ) -> None:
        """`memory` is that of the batch which will answer. The base's service has its `names`, and
        the services of the `adapters`. Each of those has its `adapter`, that one's template, and a
        `model` with its generation config."""
        self.names, self.adapters, self.adapter = names, adapters or {}, adapter
        self.template, self._memory = template, memory
        self.tokenizer, self.context, self.defaults = template.tokenizer, template.context, defaults
        self._vocabulary = model.config.get_text_config(decoder=True).vocab_size
        self._grammars = Grammars(self.tokenizer, self._vocabulary, template.declared_ends)
        self._settings_for = partial(
            GenerationSettings, model, self.tokenizer, context=self.context
        )
        if not self.embeds:
            self._settings_for(defaults.sampling, template.declared_ends).check()

    def for_model(self, name: str | None, own_names: Sequence[str]) -> "Service":
        """Returns the service that a request's `model` chooses. `own_names` choose this one."""
        if not name or name in own_names:
            return self
        if name in self.adapters:
            return self.adapters[name]
        message = f"This server has only the model {own_names[0]}."
        if self.adapters:
            message = f"The model must be one of {', '.join((own_names[0], *self.adapters))}."
        raise RequestError(404, message, "model", "model_not_found")

    def prepare(
        self,
        body: Body,
        send: Callable[[int, Update], object],
        is_lone_prompt: bool = False,
        caller: Hashable = None,
        memory: Reservation | None = None,
    ) -> Job:
        """Returns a body's job, or raises RequestError. `send` gets a choice's index and update.

        A chat that `is_lone_prompt` was made from a bare prompt, which a model without a template
        continues as plain text. Callers share no prefixes. `memory` is the request's reservation,
        if it has one already.
        """
        if body.is_answered and body.is_embedded != self.embeds:
            raise RequestError(400, _ONLY_EMBEDS if self.embeds else _DOES_NOT_EMBED, "model")
        memory = memory or Reservation(self._memory)
        scope = caller, body.cache_salt, *(self.adapter or ())
        try:
            with self.template.encoder.borrowing_from(memory.borrowing):
                asked = self._prompts(body, is_lone_prompt, memory)
            if not body.is_answered:
                return Job(asked, [], memory)
            sampling = self._sampling(body)
            settings = self._settings_for(sampling, asked[0].end_tokens)
            requests = list[Request]()
            calls = _call_constraints(body)
            schema = self._schema(body, memory, scope)
            for prompt, number in itertools.product(asked, range(body.n)):
                seed = None if sampling.seed is None else sampling.seed + number
                stream = ReplyStream(self.tokenizer, prompt, body.stop)
                grammar = None
                if schema:
                    grammar = self._grammars.new_grammar(schema, stream.end_tokens, memory)
                sampler = Sampler(settings, seed, body.likeliest)
                send_own = partial(send, len(requests))
                answer = Answer(sampler, stream, grammar, calls, send_own, memory)
                max_tokens = 0 if body.max_tokens == 0 else settings.max_tokens(len(prompt.ids))
                ids, images = list(prompt.ids), prompt.images
                requests.append(Request(ids, max_tokens, answer, scope, memory, images=images))
                requests[-1].score = answer.score if body.scores_prompt else None
                requests[-1].adapter = self.adapter.name if self.adapter else None
        except (UsageError, BudgetError) as error:
            raise RequestError.of(error, body.source) from None
        return Job(asked, requests, memory)

    def _prompts(self, body: Body, is_lone: bool, memory: Reservation) -> list[Prompt]:
        asked = []
        made = [self._chat(body, is_lone)] if isinstance(body, ChatBody) else self._texts(body)
        for each in made:
            self._check(each.ids, body)
            of_choice = _CHOICE_BYTES + _CHOICE_TOKEN_BYTES * len(each.ids)
            memory.grow(_PROMPT_TOKEN_BYTES * len(each.ids) + body.n * of_choice, "This request")
            if each.images:
                memory.grow(each.images.nbytes + body.n * of_choice, "This request")
            asked.append(each)
        return asked

    def _check(self, ids: list[int], body: Body) -> None:
        param = body.source
        if body.is_answered and not ids:
            raise RequestError(400, "The prompt is empty.", param)
        self._check_tokens(ids, param)
        if body.is_answered and self.context and len(ids) >= self.context:
            raise TooLongError.of(len(ids), self.context)

    def _check_tokens(self, ids: list[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise RequestError(400, f"The model's tokens are 0 to {self._vocabulary - 1}.", param)

    def _texts(self, body: Any) -> Iterator[Prompt]:
        given, template = listed_prompts(body.prompt), self.template
        if len(given) * body.n > MOST_CHOICES:
            raise RequestError(400, f"A request may ask for {MOST_CHOICES} answers.", "prompt")
        if body.suffix and body.echo:
            raise RequestError(400, "echo cannot be combined with suffix.", "echo")
        for each in given:
            if not isinstance(each, str):
                if body.suffix:
                    raise RequestError(400, "With suffix, the prompt must be text.", "suffix")
                yield template.token_prompt(each)
            elif body.suffix:
                yield template.infill_prompt(each, body.suffix)
            else:
                yield template.text_prompt(each, body.add_special_tokens)

    def _chat(self, body: ChatBody, is_lone_prompt: bool) -> Prompt:
        messages = [each.model_dump(exclude_none=True) for each in body.messages]
        for result in (each for each in messages if each["role"] == "tool"):
            if isinstance(parts := result["content"], list) and not self._takes_images:
                result["content"] = "\n".join(each.get("text", _UNSEEN) for each in parts)
        if self.defaults.system and messages[0]["role"] not in INSTRUCTION_ROLES:
            messages.insert(0, {"role": "system", "content": self.defaults.system})
        functions = [each.model_dump(exclude_none=True) for each in _offered(body)]
        is_plain_text = is_lone_prompt and len(messages) == 1 and not functions
        if self.defaults.is_raw or (is_plain_text and not self.template.exists):
            if functions:
                message = "With --raw there is no chat template, so there are no tools."
                raise RequestError(400, message, "tools", "unsupported_parameter")
            return self.template.raw_prompt(messages)
        tools = [{"type": "function", "function": each} for each in functions]
        return self.template.chat_prompt(
            messages,
            tools,
            body.chat_template_kwargs,
            body.reasoning_effort,
            body.continue_final_message,
        )

    @cached_property
    def _takes_images(self) -> bool:
        return self.template.images.open_early()

    def _sampling(self, body: Body) -> Sampling:
        names = {each.name for each in fields(Sampling)} & body.model_fields_set
        given = {name: getattr(body, name) for name in names}
        if isinstance(body, ChatBody) and body.max_completion_tokens:
            given["max_tokens"] = body.max_completion_tokens
        if body.max_tokens == 0:  # transformers takes no such limit.
            del given["max_tokens"]
        if body.top_k == -1:
            given["top_k"] = 0
        for key in body.logit_bias:
            if not (key.isdecimal() and len(key) < 10 and int(key) < self._vocabulary):
                raise RequestError(400, f"{key[:40]!r} is not one of the tokens.", "logit_bias")
        given["logit_bias"] = {int(key): bias for key, bias in body.logit_bias.items()}
        if isinstance(body, ChatBody) and body.top_logprobs and not body.logprobs:
            raise RequestError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return replace(self.defaults.sampling, **given)

    def _schema(self, body: Body, memory: Reservation, scope: Hashable) -> Schema | None:
        schema, param = None, body.own_names.get("response_format", "response_format")
        if (wanted := body.response_format) and wanted.type != "text":
            if wanted.type == "json_schema" and not wanted.json_schema:
                raise RequestError(400, "response_format.json_schema is missing.", param)
            schema = wanted.json_schema.own if wanted.json_schema else {"type": "object"}
        if isinstance(body, ChatBody) and _call_constraints(body).is_call:
            schema, param = _call_schema(_offered(body)), "tools"
        if schema is not None and isinstance(body, ChatBody) and body.continue_final_message:
            message = "A message of the assistant's cannot be continued under a schema."
            raise RequestError(400, message, param, "unsupported_parameter")
        try:
            return None if schema is None else self._grammars.compile(schema, memory, scope)
        except (UsageError, BudgetError) as error:
            raise RequestError.of(error, param) from None


def _call_constraints(body: Body) -> CallConstraints:
    if not isinstance(body, ChatBody):
        return CallConstraints()
    is_named = isinstance(body.tool_choice, Tool)
    return CallConstraints(
        is_call=is_named or body.tool_choice == "required",
        has_one_call=is_named or not body.parallel_tool_calls,
    )


def _offered(body: ChatBody) -> list[Function]:
    choice, offered = body.tool_choice, [each.function for each in body.tools]
    if isinstance(choice, Tool):
        offered = [each for each in offered if each.name == choice.function.name]
    if not offered and choice not in ("auto", "none"):
        raise RequestError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
    return [] if choice == "none" else offered


def _call_schema(functions: list[Function]) -> dict[str, Any]:
    calls = []
    for index, each in enumerate(functions):
        # With an id of its own, its references go on pointing within it.
        arguments = {"$id": f"urn:tool:{index}", "type": "object"} | (each.parameters or {})
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": each.name}, "arguments": arguments},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls}
