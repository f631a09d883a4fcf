"""/tokenize and /detokenize, which take and give the fields of both llama.cpp and vLLM."""

from typing import Any, ClassVar

from offload.chat.detokenizing import token_bytes
from offload.serving.json_writing import Json
from offload.serving.protocol import ChatBody, TextBody, Tokens
from offload.serving.reply import Reply


class TokenizeBody(TextBody):
    """A request to /tokenize for a text."""

    is_answered = False
    is_rendered = True  # It may turn out to be a chat.
    other_names: ClassVar = {"content": "prompt", "add_special": "add_special_tokens"}

    prompt: str
    with_pieces: bool = False

    @classmethod
    def of(cls, given: Json) -> Any:
        if given.get("messages") is not None:
            return TokenizeChatBody.of(given)
        if "content" in given and not given.keys() & {"add_special", "add_special_tokens"}:
            given = given | {"add_special": False}  # That is llama.cpp's default.
        return super().of(given)


class TokenizeChatBody(ChatBody):
    """A request to /tokenize for the prompt of a chat."""

    is_answered = False

    with_pieces: bool = False


class DetokenizeBody(TextBody):
    """A request to /detokenize."""

    source = "tokens"
    is_answered = False
    other_names: ClassVar = {"tokens": "prompt"}
    own_names: ClassVar = {"prompt": "tokens"}

    prompt: Tokens


class Tokenized(Reply):
    """A prompt's tokens."""

    body: TokenizeBody | TokenizeChatBody

    def whole(self) -> Json:
        ids = self.job.prompts[0].ids
        tokens = map(self._with_piece, ids) if self.body.with_pieces else iter(ids)
        return {"tokens": tokens, "count": len(ids)}

    def _with_piece(self, token: int) -> Json:
        """A piece that is only a part of a character is given as its bytes."""
        data = token_bytes(self._tokenizer, token)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}


class Detokenized(Reply):
    """The text of some tokens."""

    def whole(self) -> Json:
        text = self._tokenizer.decode(self.job.prompts[0].ids)
        return {"content": text, "prompt": text}
