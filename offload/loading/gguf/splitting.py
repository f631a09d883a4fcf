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
_CHINESE_OR_JAPANESE = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three digits, from the right
_LINES = r"[^\n]+|\n+"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS
)
# The scripts of East and Southeast Asia.
_ASIAN = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff"
    "\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|"
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|"
    f"[\u3105-\u312f]+|{_CHINESE_OR_JAPANESE}"
)
_JAIS_BLANKS = "|".join(
    [r"\s*[\r\n]+", *(rf"\s{{{2**n}}}(?!\S)" for n in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s"]
)


def _words(digits: str, letters: str = r"\p{L}", blanks: str = _BLANKS) -> str:
    return rf"{_ENDING}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{blanks}"


def _cased(ending: str = f"{_ENDING}?") -> str:
    """A word ends where a capital follows a small letter. llama.cpp tells them only in ASCII."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    return rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _cased_words(digits: str, ending: str = f"{_ENDING}?") -> str:
    return rf"{_cased(ending)}|{digits}|{_SIGNS}[\r\n/]*|{_BLANKS}"


_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo gigachat exaone4 mellum granite-docling jais trillion a.x-4.0": Splitting(
        (_GPT2,)
    ),
    "starcoder refact command-r smollm codeshell exaone mellum2 minerva-7b": Splitting(
        (_ONE_DIGIT, _GPT2)
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 midm-2.0": Splitting(
        (_words(_THREE_DIGITS),), True, True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_words(_THREE_DIGITS),)),
    "glm4 glm5": Splitting((_words(_THREE_DIGITS),), True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open kormo megrez": Splitting(
        (_words(_ONE_DIGIT),)
    ),
    "qwen35": Splitting((_words(_ONE_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_cased_words(_ONE_DIGIT, ""),), True, True),
    "tekken-num3": Splitting((_cased_words(_THOUSANDS, ""),), True, True),
    "gpt-4o llama4 minimax-m2 kanana2": Splitting((_cased_words(_THREE_DIGITS),)),
    "inkling2": Splitting((_cased_words(_THREE_DIGITS),), True),
    "youtu": Splitting((_YOUTU_SCRIPTS, _cased_words(_ONE_DIGIT)), True),
    "tiny_aya cohere2moe": Splitting((_THOUSANDS, _cased_words(_THREE_DIGITS))),
    "flint": Splitting(
        (_THREE_DIGITS, _CHINESE_OR_JAPANESE, rf"{_cased()}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}")
    ),
    "afmoe": Splitting((_THOUSANDS, _ASIAN, _DEEPSEEK_WORDS)),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _ONE_DIGIT)),
    "jais-2": Splitting((_words(_THREE_DIGITS, blanks=_JAIS_BLANKS),)),
    "laguna": Splitting((_LINES, _words(_ONE_DIGIT))),
    "minicpm5": Splitting((_THREE_DIGITS, _words(r"\p{N}+")), True),
    "seed-coder": Splitting((rf"{_ENDING}|{_LEAD}\p{{L}}+|{_ONE_DIGIT}|{_SIGNS}|{_BLANKS}",)),
    "exaone-moe": Splitting(
        (
            rf"{_ENDING}|{_LEAD}\p{{L}}(?:\p{{M}}| ?\p{{L}})*|{_ONE_DIGIT}|{_SIGNS}[\r\n/]?|"
            + _BLANKS,
        )
    ),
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
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Splitting(
        (_THREE_DIGITS, _CHINESE_OR_JAPANESE, _DEEPSEEK_WORDS)
    ),
}
SPLITTINGS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
# Their tokens are SentencePiece's, with a sign for the space, though the file calls them GPT-2's.
NOT_BYTE_LEVEL = ("sarvam-moe", "domyn-small")
