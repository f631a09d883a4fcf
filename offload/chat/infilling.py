"""Makes the prompt with which a model for code writes the text between a prefix and a suffix."""

from typing import Any, NamedTuple

from offload.chat.tokenizing import Escaper, TextEncoder, UnsupportedError, special_tokens


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None  # Without one, the suffix comes first, and the answer continues the prefix.


_KNOWN = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001  # DeepSeek
    _Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Markers("[PREFIX]", "[SUFFIX]", None),  # Codestral
)
# These end a file in the training data, though a chat model's config does not name them.
_ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|repo_name|>"),
    *("<|file_separator|>", "▁<EOT>"),
)


class Infiller:
    """Finds a model's tokens for filling in the middle, by their names in its vocabulary."""

    def __init__(self, tokenizer: Any, encoder: TextEncoder) -> None:
        """Raises UnsupportedError if the model has none."""
        self._encoder = encoder
        self._ids = ids = {
            name: token
            for name in (*_ENDS, *(name for each in _KNOWN for name in each if name))
            if (token := tokenizer.convert_tokens_to_ids(name)) is not None
            and tokenizer.convert_ids_to_tokens(token) == name
        }
        found = (each for each in _KNOWN if all(name in ids for name in each if name))
        if (markers := next(found, None)) is None:
            raise UnsupportedError("suffix", "This model has no tokens for filling in a text.")
        self._markers = markers
        self.end_tokens = frozenset(ids.values())
        self._start = [each for each in encoder.encode_plain("") if each == tokenizer.bos_token_id]
        names = {*ids, *special_tokens(tokenizer).values()}
        self._escaper = Escaper([each for each in names if len(each) > 1])

    def encode(self, prefix: str, suffix: str) -> list[int]:
        """A special token that the texts spell out stays text, since source files may have any."""
        markers, ids, encoder = self._markers, self._ids, self._encoder
        before = [ids[markers.prefix], *encoder.encode_rendered(self._escaper.escape(prefix))]
        after = encoder.encode_rendered(self._escaper.escape(suffix), is_within=True)
        if markers.middle is None:
            return [*self._start, ids[markers.suffix], *after, *before]
        return [*self._start, *before, ids[markers.suffix], *after, ids[markers.middle]]
