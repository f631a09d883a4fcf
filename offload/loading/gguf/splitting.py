"""How each byte-level vocabulary cuts text into words, by the name that a GGUF file gives it."""

from typing import NamedTuple


class Splitting(NamedTuple):
    """The pre-tokenizer of a byte-level vocabulary."""

    patterns: tuple[str, ...]  # each cuts what the one before it left
    keeps_known_words: bool = False  # a word that is a token is not merged from its bytes
    adds_start: bool = False  # it adds a start token, unless the file says otherwise


_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDING}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, ending: str) -> str:
    """llama.cpp tells capitals from small letters only in ASCII."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo gigachat exaone4 mellum granite-docling": Splitting((_GPT2,)),
    "starcoder refact command-r smollm codeshell exaone": Splitting((_ONE_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 lfm2": Splitting((_words(_THREE_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_words(_THREE_DIGITS),)),
    "glm4 glm5": Splitting((_words(_THREE_DIGITS),), True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open": Splitting((_words(_ONE_DIGIT),)),
    "qwen35": Splitting((_words(_ONE_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_cased_words(_ONE_DIGIT, ""),), True, True),
    "gpt-4o llama4 minimax-m2": Splitting((_cased_words(_THREE_DIGITS, f"{_ENDING}?"),)),
    "kimi-k2": Splitting(
        (
            rf"\p{{Han}}+|{_LEAD}[\p{{L}}&&[^\p{{Han}}]]+{_ENDING}?|{_THREE_DIGITS}|"
            r" ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS,
        )
    ),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, _ONE_DIGIT)),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _EAST_ASIAN,
            r"\p{N}+",
        )
    ),
    "deepseek-v3": Splitting(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _BLANKS,
        )
    ),
}
SPLITTINGS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
