"""The tokens of a GGUF file: which are special, and which end an answer, as llama.cpp decides."""

from offload.loading.gguf.metadata import Metadata

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4

# A file names at most three tokens that end an answer. llama.cpp also stops at any of these.
_END_TEXTS = (
    "<|eot_id|> <|eom_id|> <|eot|> <|end_of_text|> <|im_end|> <|endoftext|> <|end|> <|return|> "
    "<|call|> <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <eos> "
    "</s> <EOT> _<EOT> [EOT] [EOS] [e~[ <|ifm|im_end|> <\uff5cend▁of▁sentence\uff5c>"
)
_END_TEXTS_BY_SPLITTING = {"flint": "<|user|> <|observation|>"}
# The tokens for filling in the middle of code, by role. Where a file does not name one, it is
# found by its text.
_INFILL_TEXTS = {
    "pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    "suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    "mid": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> "
    "<|code_middle|> <|middle|> <|plamo:fim_middle|>",
    "pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "sep": "<|file_sep|> <|plamo:file_separator|>",
}
_OLDER_INFILL_KEYS = {"pre": "prefix", "suf": "suffix", "mid": "middle"}
_ENDING_INFILL_ROLES = ("pad", "rep", "sep")
# In a vocabulary that has one of these, </s> is an HTML tag.
_MARKERS_OF_HTML = ("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="')
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class Vocabulary:
    """The tokens of a GGUF file, their ids and their roles."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        # Ollama lists tokens for images that have no row in the text model's embeddings.
        embeddings = metadata.tensors.get("token_embd.weight")
        size = embeddings.shape[0] if embeddings else None
        self.tokens: list[str] = metadata.get("tokenizer.ggml.tokens", [])[:size]
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self._size = size or len(self.tokens)

    def named(self, role: str) -> int | None:
        """Returns the id of the token that the file names for a role such as "bos"."""
        index = self._metadata.get(f"tokenizer.ggml.{role}_token_id")
        if not self._is_id(index) and self._metadata.get("tokenizer.ggml.model") == "llama":
            index = _SENTENCEPIECE_IDS.get(role)
        return index if self._is_id(index) else None

    def end_ids(self) -> list[int]:
        """Returns llama.cpp's end-of-generation tokens, with the file's own first."""
        ends = [self.named(role) for role in ("eos", "eot", "eom")]
        ends += self._metadata.get("tokenizer.ggml.eos_token_ids", [])  # Ollama's
        splitting = str(self._metadata.get("tokenizer.ggml.pre"))
        ends += self._found(f"{_END_TEXTS} {_END_TEXTS_BY_SPLITTING.get(splitting, '')}")
        ends += [self._infill(role) for role in _ENDING_INFILL_ROLES]
        exceptions = []
        has_call = bool(self._found("<|call|> <|calls|>"))
        if has_call and self._found("<|return|> <|flush|>"):
            exceptions += self._found("<|end|>")  # there it ends one message of an answer
        if self._has_html_tag():
            exceptions += self._found("</s>")
        valid = [each for each in dict.fromkeys(ends) if each is not None and self._is_id(each)]
        return [each for each in valid if each not in exceptions]

    def suppressed_ids(self) -> list[int]:
        return list(filter(self._is_id, self._metadata.get("tokenizer.ggml.suppress_tokens", [])))

    def added_tokens(self) -> dict[str, bool]:
        """Returns the tokens that are matched before a text is split, and whether each is special.

        llama.cpp takes gpt-oss's <|start|>, <|end|> and the like for plain added tokens, so as to
        print them. They stay special here, since they begin and end a turn.
        """
        stated = self._metadata.get("tokenizer.ggml.token_type", ())
        kinds = dict(zip(range(len(self.tokens)), stated, strict=False))
        controls = {*self._found(_END_TEXTS), *self.end_ids(), *map(self._infill, _INFILL_TEXTS)}
        # In Qwen's vocabulary </s> is a plain word, which its own tokenizer never makes from text.
        tag = self.ids.get("</s>", -1)
        if tag != self.named("eos") and (self._has_html_tag() or kinds.get(tag) == _NORMAL):
            controls.discard(tag)
            kinds[tag] = _NORMAL
        added = {}
        for index, token in enumerate(self.tokens):
            kind = kinds.get(index)
            is_special = kind in (_UNKNOWN, _CONTROL) or index in controls
            if token and (is_special or kind == _USER_DEFINED):
                added[token] = is_special
        return added

    def _infill(self, role: str) -> int | None:
        named = (self.named(_OLDER_INFILL_KEYS.get(role, f"fim_{role}")), self.named(f"fim_{role}"))
        candidates = (*named, *self._found(_INFILL_TEXTS[role]))
        return next((each for each in candidates if each is not None), None)

    def _has_html_tag(self) -> bool:
        return any(marker in self.ids for marker in _MARKERS_OF_HTML)

    def _found(self, texts: str) -> list[int]:
        return [self.ids[text] for text in texts.split() if text in self.ids]

    def _is_id(self, value: object) -> bool:
        return type(value) is int and 0 <= value < self._size
