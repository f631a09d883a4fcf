"""A tokenizer from a GGUF file's vocabulary, which gives the ids that llama.cpp gives."""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from offload.base.errors import CheckpointError
from offload.loading.gguf.metadata import Metadata
from offload.loading.gguf.splitting import NOT_BYTE_LEVEL, SPLITTINGS, Splitting
from offload.loading.gguf.vocabulary import Vocabulary

Ids = dict[str, int]  # of the tokens, by their text
Merges = list[tuple[str, str]]

_SPACE = "▁"
_PREPENDING = "tokenizer.ggml.metaspace.prepend_scheme"
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_KNOWN_KEYS = re.compile(
    r"tokenizer\.(chat_templates?(\..*)?|huggingface\.json)|tokenizer\.ggml\.("
    r"model|pre|tokens|scores|merges|token_type(_count)?|suppress_tokens|add_space_prefix"
    r"|\w+_token_ids?|add_\w+_token|normalizer\.nfc|metaspace\.prepend_scheme"
    # llama.cpp uses these only to tidy its output, or with other kinds of tokenizer.
    r"|clean_spaces|remove_extra_whitespaces|precompiled_charsmap)"
)
_NEUTRAL_VALUES = {
    "tokenizer.ggml.normalizer.lowercase": False,
    "tokenizer.ggml.normalizer.strip_accents": False,
}


def tokenizer_of(metadata: Metadata) -> Any:
    for key in metadata.keys_under("tokenizer."):
        if not _KNOWN_KEYS.fullmatch(key) and metadata.get(key) != _NEUTRAL_VALUES.get(key):
            raise metadata.refusal(key)
    kind, vocabulary = metadata.get("tokenizer.ggml.model", "none"), Vocabulary(metadata)
    added = vocabulary.added_tokens()
    named = {
        f"{ours}_token": vocabulary.tokens[index]
        for ours, theirs in _NAMED.items()
        if (index := vocabulary.named(theirs)) is not None and index < len(vocabulary.tokens)
    }
    # No merge may make a special token, or text could become one without being parsed as one.
    mergeable = [token for token in vocabulary.tokens if not added.get(token)]
    # It is filled afterwards, since transformers would take seconds to copy a full one.
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(BPE()),
        chat_template=chat_template_of(metadata),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer, starts = wrapped.backend_tokenizer, True
    if kind == "gpt2" and metadata.get("tokenizer.ggml.pre") not in NOT_BYTE_LEVEL:
        merges = _known(_listed_merges(metadata), mergeable)
        starts = _byte_level(tokenizer, metadata, vocabulary.ids, merges).adds_start
    elif kind in ("llama", "gemma4", "gpt2"):
        is_scored, starts = kind == "llama", kind != "gpt2"
        pairs = _scored_merges(metadata, vocabulary) if is_scored else _listed_merges(metadata)
        _sentencepiece(tokenizer, metadata, vocabulary.ids, _known(pairs, mergeable), is_scored)
    else:
        raise _unknown(metadata, f"is of the kind {str(kind)[:40]!r}")
    tokenizer.add_tokens(_added_tokens(metadata, added))
    starts = metadata.get("tokenizer.ggml.add_bos_token", starts) or kind == "gemma4"
    ends = metadata.get("tokenizer.ggml.add_eos_token")
    first = named.get("bos_token") if starts else None
    last = named.get("eos_token") if ends else None
    tokenizer.post_processor = _surround(first, last, vocabulary.ids)
    for name, token in named.items():
        setattr(wrapped, name, token)
    return wrapped


def is_splitting_unstated(metadata: Metadata) -> bool:
    """Whether the file does not say how text is split, as those from before 2024 do not."""
    return metadata.get("tokenizer.ggml.model") == "gpt2" and not metadata.get("tokenizer.ggml.pre")


def _unknown(metadata: Metadata, problem: str) -> CheckpointError:
    return CheckpointError(
        f"The tokenizer in {metadata.name} {problem}, which offload cannot build. Name the model "
        "that it was made from with config= (--config)."
    )


def _byte_level(tokenizer: Tokenizer, metadata: Metadata, ids: Ids, merges: Merges) -> Splitting:
    name = metadata.get("tokenizer.ggml.pre") or "default"
    if (splitting := SPLITTINGS.get(name)) is None:
        raise _unknown(metadata, f"splits text in the way of {name[:40]!r}")
    if metadata.get(_PREPENDING, "never") != "never":
        raise metadata.refusal(_PREPENDING)
    if steps := _composing(metadata):
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.model = BPE(ids, merges, ignore_merges=splitting.keeps_known_words)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return splitting


def _composing(metadata: Metadata) -> list[Any]:
    """Returns the step that joins letters and their accents, if the model's own tokenizer has it.
    llama.cpp leaves it out for these kinds of vocabulary."""
    return [normalizers.NFC()] if metadata.get("tokenizer.ggml.normalizer.nfc") else []


def _listed_merges(metadata: Metadata) -> Iterable[tuple[str, str]]:
    return (merge.partition(" ")[::2] for merge in metadata["tokenizer.ggml.merges"])


def _scored_merges(metadata: Metadata, vocabulary: Vocabulary) -> Iterable[tuple[str, str]]:
    """Returns SentencePiece's merges: the pairs that make the best-scored token come first."""
    scores = metadata.get("tokenizer.ggml.scores") or [0] * len(vocabulary.tokens)
    return (
        (token[:cut], token[cut:])
        for token in sorted(vocabulary.ids, key=lambda token: -scores[vocabulary.ids[token]])
        for cut in range(len(token) - 1, 0, -1)
    )


def _known(pairs: Iterable[tuple[str, str]], tokens: list[str]) -> Merges:
    """Returns the pairs that make a token, in the vocabulary's own strings to save memory."""
    own = {token: token for token in tokens}
    return [(own[a], own[b]) for a, b in pairs if a in own and b in own and a + b in own]


def _sentencepiece(
    tokenizer: Tokenizer, metadata: Metadata, ids: Ids, merges: Merges, is_scored: bool
) -> None:
    tokenizer.model = BPE(ids, merges, byte_fallback=True)
    steps = [*_composing(metadata), normalizers.Replace(" ", _SPACE)]
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    # As in llama.cpp, each kind has its own key for a space before the text, and ignores the other.
    scheme = "never" if is_scored else metadata.get(_PREPENDING, "never")
    if scheme not in ("never", "first"):
        raise metadata.refusal(_PREPENDING)
    if scheme == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
        back.append(decoders.Strip(" ", 1, 0))
    elif is_scored and metadata.get("tokenizer.ggml.add_space_prefix", True):
        steps.insert(0, normalizers.Prepend(_SPACE))
        back.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(back)


def _added_tokens(metadata: Metadata, added: dict[str, bool]) -> list[AddedToken]:
    # Phi-3's take the white space that follows them. Only the model's name tells.
    is_phi3 = re.search("phi-?3", str(metadata.get("general.name", "")), re.IGNORECASE) is not None
    return [
        AddedToken(
            token,
            special=is_special,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, is_special in added.items()
    ]


def _surround(first: str | None, last: str | None, ids: Ids) -> TemplateProcessing:
    """Adds these tokens around a text. They go by names, as their text could look like syntax."""
    specials = [
        {"id": name, "ids": [ids[token]], "tokens": [token]}
        for name, token in (("first", first), ("last", last))
        if token is not None
    ]
    before = [] if first is None else ["first"]
    after = [] if last is None else ["last"]
    single = [*before, "$A", *after]
    return TemplateProcessing(single, [*single, *before, "$B", *after], specials)


def chat_template_of(metadata: Metadata) -> str | dict[str, str] | None:
    default = metadata.get("tokenizer.chat_template")
    # The name of a format that is built into llama.cpp would render as itself, for any messages.
    if default and "{" not in default:
        raise _unknown(metadata, f"names llama.cpp's own chat template {default[:40]!r}")
    others = metadata.under("tokenizer.chat_template.")
    return {"default": default, **others} if default and others else default
