"""A tokenizer from a GGUF file's vocabulary, which gives the ids that llama.cpp gives."""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import GenerationConfig, PreTrainedTokenizerFast

from offload.base.errors import CheckpointError
from offload.models.gguf.metadata import Metadata
from offload.models.gguf.splitting import SPLITTINGS, Splitting

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "▁"
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}

# A file names one or two tokens that end an answer. Models that have these use them too.
_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<eos>"),
)


def tokenizer_of(metadata: Metadata) -> Any:
    kind, tokens = metadata.get("tokenizer.ggml.model", "none"), _tokens(metadata)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    named = {
        f"{ours}_token": tokens[index]
        for ours, theirs in _NAMED.items()
        if (index := metadata.get(f"tokenizer.ggml.{theirs}_token_id")) in range(len(tokens))
    }
    # It is filled afterwards, since transformers would take seconds to copy a full one.
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(BPE()),
        chat_template=_chat_template(metadata),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer, starts = wrapped.backend_tokenizer, True
    if kind == "gpt2":
        starts = _byte_level(tokenizer, metadata, vocabulary).adds_start
    elif kind == "gemma4":
        _sentencepiece(tokenizer, metadata, vocabulary, _listed_merges(metadata, vocabulary))
    elif kind == "llama":
        _sentencepiece(tokenizer, metadata, vocabulary, _scored_merges(metadata, vocabulary))
        named = dict(zip(("unk_token", "bos_token", "eos_token"), tokens, strict=False)) | named
    else:
        raise _unknown(metadata, f"is of the kind {str(kind)[:40]!r}")
    tokenizer.add_tokens(_added_tokens(metadata, tokens))
    first = [named.get("bos_token")] * bool(
        metadata.get("tokenizer.ggml.add_bos_token", starts) or kind == "gemma4"
    )
    last = [named.get("eos_token")] * bool(metadata.get("tokenizer.ggml.add_eos_token"))
    around = [[token for token in side if token] for side in (first, last)]
    tokenizer.post_processor = _surround(around, vocabulary)
    for name, token in named.items():
        setattr(wrapped, name, token)
    return wrapped


def is_splitting_unstated(metadata: Metadata) -> bool:
    """Files from before 2024's converter do not say how their text is split."""
    return metadata.get("tokenizer.ggml.model") == "gpt2" and not metadata.get("tokenizer.ggml.pre")


def generation_config_of(metadata: Metadata, config: Any) -> Any:
    tokens, kinds = _tokens(metadata), metadata.get("tokenizer.ggml.token_type", ())
    own = {token: index for index, token in enumerate(tokens) if token in _END_TOKENS}
    if "<|return|>" in own:  # there it ends one message of an answer
        own.pop("<|end|>", None)
    ends = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    ends += [index for index in own.values() if len(kinds) > index]
    ends = [
        each for each in dict.fromkeys(ends) if type(each) is int and 0 <= each < config.vocab_size
    ]
    sampling = {
        ours: metadata.get(f"general.sampling.{theirs}") for ours, theirs in _SAMPLING.items()
    }
    sampling = {name: value for name, value in sampling.items() if value}
    return GenerationConfig(
        bos_token_id=config.bos_token_id,
        eos_token_id=ends or None,
        pad_token_id=next(iter(ends), None) if config.pad_token_id is None else config.pad_token_id,
        **({"do_sample": True, **sampling} if "temperature" in sampling else {}),
    )


def _tokens(metadata: Metadata) -> list[str]:
    return metadata.get("tokenizer.ggml.tokens", [])


def _unknown(metadata: Metadata, problem: str) -> CheckpointError:
    return CheckpointError(
        f"The tokenizer in {metadata.name} {problem}, which offload cannot build. Name the model "
        "that it was made from with config= (--config)."
    )


def _byte_level(tokenizer: Tokenizer, metadata: Metadata, vocabulary: dict[str, int]) -> Splitting:
    name = metadata.get("tokenizer.ggml.pre") or "default"
    if (splitting := SPLITTINGS.get(name)) is None:
        raise _unknown(metadata, f"splits text in the way of {name[:40]!r}")
    merges = _listed_merges(metadata, vocabulary)
    tokenizer.model = BPE(vocabulary, merges, ignore_merges=splitting.keeps_known_words)
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return splitting


def _listed_merges(metadata: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in metadata["tokenizer.ggml.merges"])
    return _known(pairs, vocabulary)


def _scored_merges(metadata: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Of all neighbours, those that make the token with the best score are joined first."""
    scores = metadata.get("tokenizer.ggml.scores") or [0] * len(_tokens(metadata))
    pairs = (
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(len(token) - 1, 0, -1)
    )
    return _known(pairs, vocabulary)


def _known(pairs: Iterable[tuple[str, str]], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """In the vocabulary's own strings: half a million more would raise the process's peak."""
    own = {token: token for token in vocabulary}
    return [(own[a], own[b]) for a, b in pairs if a in own and b in own and a + b in own]


def _sentencepiece(
    tokenizer: Tokenizer,
    metadata: Metadata,
    vocabulary: dict[str, int],
    merges: list[tuple[str, str]],
) -> None:
    tokenizer.model = BPE(vocabulary, merges, byte_fallback=True)
    spaced = metadata.get("tokenizer.ggml.add_space_prefix", True)
    steps = [normalizers.Prepend(_SPACE)] * spaced + [normalizers.Replace(" ", _SPACE)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1, 0)] * spaced)


def _added_tokens(metadata: Metadata, tokens: list[str]) -> list[AddedToken]:
    """Those that are found in the text before it is split."""
    # Phi-3's take the white space that follows them. Only the model's name tells.
    is_phi3 = re.search("phi-?3", str(metadata.get("general.name", "")), re.IGNORECASE) is not None
    kinds = metadata.get("tokenizer.ggml.token_type", ())
    return [
        AddedToken(
            token,
            special=kind != _USER_DEFINED or token in _END_TOKENS,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, kinds, strict=False)
        if token and (kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or token in _END_TOKENS)
    ]


def _surround(around: list[list[str]], vocabulary: dict[str, int]) -> TemplateProcessing:
    """A token's own text could be taken for the template's syntax, so each goes by a name."""
    first, last = ([name] * len(side) for name, side in zip(("first", "last"), around, strict=True))
    specials = [
        {"id": name, "ids": [vocabulary[token]], "tokens": [token]}
        for name, side in zip(("first", "last"), around, strict=True)
        for token in side
    ]
    single = [*first, "$A", *last]
    return TemplateProcessing(single, [*single, *first, "$B", *last], specials)


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    default, others = (
        metadata.get("tokenizer.chat_template"),
        metadata.under("tokenizer.chat_template."),
    )
    return {"default": default, **others} if default and others else default
