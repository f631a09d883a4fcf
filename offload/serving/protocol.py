"""The bodies of OpenAI's requests, as pydantic models. A null parameter counts as left out."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json, to_json

from offload.chat.image_marks import image_part
from offload.serving.errors import RequestError

MOST_CHOICES = 128  # the answers that one request may ask for, over all of its prompts
_MOST_STOPS, _LONGEST_STOP = 64, 1000
_MOST_LOGPROBS = 20
_LONGEST_SALT = 1024
_LONGEST_VARIABLES = 32_000  # bytes of JSON; each new set of variables is probed and then kept
# These are checked first, since pydantic would describe an error in each of the items.
MOST_ITEMS = {"messages": 20_000, "logit_bias": 20_000, "tools": 4096, "stop": _MOST_STOPS}

HINTS = {  # These parameters are ignored, since an answer is right without them.
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("cache_prompt", "id_slot", "n_keep", "timings_per_token", "return_progress"),  # llama.cpp's
    "keep_alive",  # Ollama's
}
_UNSUPPORTED = {  # These are refused unless they have the value that changes nothing.
    "best_of": 1,
    "modalities": ["text"],
    "function_call": "none",
    "parse_special": True,
    **dict.fromkeys(("functions", "audio", "web_search_options")),
    # llama.cpp's clients send these samplers even when they are off.
    **dict.fromkeys(("typical_p", "tfs_z"), 1),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
}
_UNSET_BY_MINUS_ONE = ("max_tokens", "max_completion_tokens", "seed")  # as llama.cpp has it

_FAIL_FAST = Field(fail_fast=True)
Tokens = Annotated[list[int], _FAIL_FAST]
Stop = Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]
Count = Annotated[int, Field(ge=1, le=2**31)]
CountOrZero = Annotated[int, Field(ge=0, le=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Logprobs = Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True)


class Function(_Part):
    """A function that the model may call."""

    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Part):
    """An entry of a request's `tools`, or a `tool_choice` that names a function."""

    type: Literal["function"]
    function: Function


class _Called(_Part):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(_Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called


class Message(_Part):
    """A message of a chat request, with its parts joined into one text unless it has images."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: Annotated[list[_Call], _FAIL_FAST] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_all_that_was_said(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        for name in ("function_call", "audio", "images"):
            if message.get(name):
                raise ValueError(f"a message's {name} is not supported")
        if refusal := message.get("refusal"):
            parts = message.get("content") or []
            parts = parts if isinstance(parts, list) else [{"type": "text", "text": parts}]
            return message | {"content": [*parts, {"type": "refusal", "refusal": refusal}]}
        return message

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            if not isinstance(content, str | None):
                raise ValueError("content is a string, or a list of parts")
            return content or ""
        parts = [*map(_plain_part, content)]
        has_images = any(each["type"] != "text" for each in parts)
        return parts if has_images else "\n".join(each["text"] for each in parts)


def _plain_part(part: Any) -> dict[str, Any]:
    """An image's `detail` is left out, since the model's processor decides its size."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("text", "refusal") and isinstance(text := part.get(kind), str):
        return {"type": "text", "text": text}
    if kind != "image_url":
        raise ValueError(f"only text and images are taken, and this part is {str(kind)[:40]}")
    source = part.get(kind)
    if not isinstance(url := source.get("url") if isinstance(source, dict) else source, str):
        raise ValueError("an image_url part needs image_url.url")
    return image_part(url)


class _Schema(_Part):
    own: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(_Part):
    include_usage: bool | None = None


class Body(BaseModel):
    """The parameters that every endpoint takes."""

    model_config = ConfigDict(strict=True, extra="forbid")
    source: ClassVar[str]  # the parameter that holds the prompt
    is_rendered: ClassVar[bool] = False  # whether it goes through the chat template
    is_answered: ClassVar[bool] = True  # If not, only its prompt's tokens are wanted.
    is_embedded: ClassVar[bool] = False  # whether its answer is a vector
    # Other servers have these names for its fields.
    other_names: ClassVar[dict[str, str]] = {
        "repeat_penalty": "repetition_penalty",
        "n_predict": "max_tokens",
    }
    own_names: ClassVar[dict[str, str]] = {}  # what its API calls the fields that were translated

    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: list[Stop] = []
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    response_format: ResponseFormat | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=_LONGEST_SALT)] | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None

    @property
    @abstractmethod
    def likeliest(self) -> int | None:
        """The number of alternatives to give for each token, or None for no log-probabilities."""

    @property
    def scores_prompt(self) -> bool:
        """Whether the prompt's tokens get log-probabilities too."""
        return False

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        if not isinstance(stop, str):
            return stop
        return [stop] if stop else []

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Returns the checked body. Raises RequestError, which names the first wrong parameter."""
        try:
            return cls._checked(cls._without_hints(given))
        except RequestError as error:
            raise error.renamed(cls.own_names) from None

    @classmethod
    def _without_hints(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the parameters that ask for something, under the names of the fields."""
        own = {key: e for key, e in given.items() if e is not None and key not in HINTS}
        for other, name in cls.other_names.items():
            if other in own:
                own.setdefault(name, own.pop(other))
        for name in _UNSET_BY_MINUS_ONE:
            if own.get(name) == -1:
                del own[name]
        for name, harmless in _UNSUPPORTED.items():
            if own.pop(name, harmless) != harmless:
                raise RequestError(400, f"{name} is not supported.", name, "unsupported_parameter")
        return own

    @classmethod
    def _checked(cls, own: dict[str, Any]) -> Self:
        if own.get("stream") and not cls.is_answered:
            raise RequestError(400, "This route does not stream.", "stream")
        for name, value in own.items():
            if name not in cls.model_fields:
                raise RequestError.of_unknown(name)
            most = MOST_ITEMS.get(name)
            if most and isinstance(value, list | dict) and len(value) > most:
                raise RequestError(400, f"{name} may have {most} items at most.", name)
        try:
            return cls.model_validate(own)
        except ValidationError as error:
            raise _explained(error.errors(include_url=False)[0]) from None

    @classmethod
    def takes(cls, name: str) -> bool:
        """Whether a row's column of this name is a parameter, if only one to be refused."""
        return name in (*cls.model_fields, *cls.other_names, *_UNSUPPORTED, "suffix")


class ChatBody(Body):
    """A request to /v1/chat/completions."""

    source = "messages"
    is_rendered = True

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Logprobs = 0
    tools: Annotated[list[Tool], _FAIL_FAST] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients turn it off to continue a message.

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @classmethod
    def _checked(cls, own: dict[str, Any]) -> Self:
        body = super()._checked(own)
        if body.add_generation_prompt == body.continue_final_message:
            message = "add_generation_prompt must be the opposite of continue_final_message."
            raise RequestError(400, message, "add_generation_prompt")
        return body

    @field_validator("chat_template_kwargs")
    @classmethod
    def _short(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if len(to_json(variables)) > _LONGEST_VARIABLES:
            raise ValueError(f"it may have {_LONGEST_VARIABLES} bytes at most")
        return variables


def _kind_of_prompt(prompt: Any) -> str:
    """A list is of the kind of its first item, so that it is checked as that kind alone."""
    if not isinstance(prompt, list):
        return "one text"
    if prompt and isinstance(prompt[0], str | list):
        return "many texts" if isinstance(prompt[0], str) else "many of tokens"
    return "one of tokens"


Prompts = Annotated[
    Annotated[str, Tag("one text")]
    | Annotated[list[str], _FAIL_FAST, Tag("many texts")]
    | Annotated[Tokens, Tag("one of tokens")]
    | Annotated[list[Tokens], _FAIL_FAST, Tag("many of tokens")],
    Discriminator(_kind_of_prompt),
]


def listed_prompts(given: Any) -> list[str | list[int]]:
    """Returns each of the `Prompts`, as a text or as tokens."""
    return [given] if _kind_of_prompt(given).startswith("one") else list(given)


class TextBody(Body):
    """A request to /v1/completions."""

    source = "prompt"

    prompt: Prompts
    logprobs: Logprobs | None = None
    echo: bool = False
    suffix: str = ""
    add_special_tokens: bool = True
    max_tokens: CountOrZero | None = None  # 0 only scores the prompt

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    @property
    def likeliest(self) -> int | None:
        return self.logprobs


def read_object(data: bytes | bytearray) -> dict[str, Any]:
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(400, f"This is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError(400, "This must be a JSON object.")
    return value


def _explained(error: Any) -> RequestError:
    """Restates pydantic's error in OpenAI's shape, without the names of a union's branches."""
    first, *rest = error["loc"]
    inner = [
        e for e in rest if isinstance(e, int) or (e.isidentifier() and e not in ("str", "Tool"))
    ]
    param = (first + "".join(f"[{e}]" if isinstance(e, int) else f".{e}" for e in inner))[:200]
    if first == "tool_choice":
        return RequestError(400, "tool_choice is none, auto, required or a function.", first)
    if error["type"] == "missing":
        return RequestError(400, f"{param} is missing.", param, "missing_required_parameter")
    code = "invalid_type" if error["type"].endswith("_type") else "invalid_value"
    return RequestError(400, f"{param}: {error['msg'].removeprefix('Value error, ')}.", param, code)
