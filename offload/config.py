"""Every option of loading a model, declared once.

The signatures and help of `load`, `plan`, `load_tokenizer` and `wrap`, the command line's flags and
the fingerprints of resumed runs all follow from the fields of `Options`. Importing this module does
not import torch, so that `offload --help` is quick.
"""

# ruff: noqa: RUF009  `_option` returns a dataclass field.

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offload.base.errors import UsageError
from offload.base.folders import parse_paths
from offload.base.sizes import Size
from offload.devices.registry import device_choices

if TYPE_CHECKING:
    import torch

NGRAM = "ngram"  # the draft that needs no model
MTP = "mtp"  # the multi-token-prediction head that comes with a checkpoint
NO_DRAFT = "none"  # It also turns off the drafts that are used without being asked for.
AUTO_MMPROJ, NO_MMPROJ = "auto", "none"
PathName = str | os.PathLike[str]

# What these keywords of `from_pretrained` ask for is what offload does anyway.
_IGNORED = ("low_cpu_mem_usage", "offload_state_dict", "offload_buffers", "weights_only")


class Effect(Enum):
    """What an option does to the answers, and so whether a resumed run must keep its value."""

    SAME = "It moves work about, which changes only rounding."
    CHANGED = "Its value changes the answers."
    BY_FILES = "It names files, whose contents change the answers."


class Group(Enum):
    """A set of flags that a command takes whole. `--help` lists them in this order."""

    SOURCE, ARITHMETIC, PLACEMENT, DECODING, CONTEXT, ADAPTER, IMAGES = range(7)


@dataclass(frozen=True)
class Flag:
    """How the command line offers an option."""

    group: Group
    heading: str  # the section of --help that lists it
    help: str
    metavar: str | None = None  # A value shown as SIZE is also checked as one.
    kind: Any = str | None  # the type that the text is read as
    names: tuple[str, ...] = ()  # if they differ from the option's own
    default: str | None = None  # a word that stands for the option's default
    min: int | None = None
    max: int | None = None


@dataclass(frozen=True)
class Option:
    """The declaration of a field of `Options`."""

    help: str
    effect: Effect
    flag: Flag | None = None
    check: Callable[[str, Any], None] | None = None  # raises for a bad value, other than None
    default: Any = None
    for_wrap: bool = False  # `wrap` takes it too
    for_draft: bool = False  # a draft model is loaded with the same value


def _option(*arguments: Any, **settings: Any) -> Any:
    declared = Option(*arguments, **settings)
    return field(default=declared.default, metadata={Option: declared})


def _count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise UsageError(f"{name} must be a positive whole number, not {value!r}.")


def _share(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and 0 <= value < 1):
        raise UsageError(
            f"{name} is the share of neurons to skip: at least 0 and below 1, not {value!r}."
        )


def _names(what: str, kind: Any = str | os.PathLike) -> Callable[[str, Any], None]:
    def check(name: str, value: object) -> None:
        if not isinstance(value, kind):
            raise UsageError(f"{name} must be {what}, not {value!r}.")

    return check


SAME, CHANGED, BY_FILES = Effect
SOURCE, ARITHMETIC, PLACEMENT, DECODING, CONTEXT, ADAPTER, IMAGES = Group
_source = partial(Flag, SOURCE, "Model")
_placement = partial(Flag, PLACEMENT, "Memory")
_speed = partial(Flag, DECODING, "Speed")
_folders = partial(_placement, metavar="DIR", kind=list[Path] | None)
_number = partial(Flag, kind=int | None, min=1)


@dataclass(frozen=True, kw_only=True, repr=False)  # A repr would show the token.
class Options:
    """The options as the user gave them. loading/options.py parses those that need torch."""

    ram: Size | None = _option(
        "The most that the model may add to the process, KV cache and activations included: bytes, "
        '"12GB", "11.5 GiB" or "60%". By default, what is free less a margin.',
        SAME,
        _placement(
            "The most for the whole process: 2GB, 1.5GiB, 60%. By default, what is free.", "SIZE"
        ),
        for_wrap=True,
    )
    gpu: Size | None = _option(
        "The budget of VRAM, written like `ram`. 0 means the CPU only. By default, what is free on "
        "the GPU, if there is one that works.",
        SAME,
        _placement("The most VRAM: 8GB, 60%; 0 is the CPU only. By default, what is free.", "SIZE"),
        for_wrap=True,
    )
    cxl: Size | None = _option(
        "The budget of CXL memory, which `ram` leaves out. 0 means none.",
        SAME,
        _placement("The most CXL memory; 0 is none. By default, what is free.", "SIZE"),
        for_wrap=True,
    )
    cxl_nodes: Sequence[int] | None = _option(
        "The NUMA nodes of the CXL tier. By default, those that CXL devices back.",
        SAME,
        _placement("The NUMA nodes of that tier, such as 2,3. By default, CXL's.", "LIST"),
        for_wrap=True,
    )
    mirror: PathName | Sequence[PathName] | None = _option(
        "A folder on another drive with a copy of the checkpoint's weight files, or several. They "
        "share the reads.",
        SAME,
        _folders("A copy of the model on another drive, which shares the reads."),
    )
    scratch: PathName | Sequence[PathName] | None = _option(
        "A folder on a fast drive, for the KV cache and the training state that the budgets cannot "
        "hold. By default, offload's cache folder. Several share it by their rates.",
        SAME,
        _folders("A fast drive for what RAM cannot hold, or several. By default, the cache."),
        for_wrap=True,
    )
    device: "str | int | torch.device | None" = _option(
        '"cuda:1", "cuda" or "cpu". By default, the GPU if it has room for the activations.',
        SAME,
        _placement(f"{device_choices('or')}.", "NAME", str, default="auto"),
        for_wrap=True,
    )
    dtype: "torch.dtype | str | None" = _option(
        "The dtype of activations; weights stay as stored. By default, the fastest that is no "
        "coarser than the checkpoint. Only an explicit float32 keeps them from being rounded to 8 "
        "bits where they meet quantized weights.",
        CHANGED,
        Flag(
            ARITHMETIC,
            "Model",
            "Of activations: auto, float32, bfloat16 or float16.",
            "NAME",
            str,
            default="auto",
        ),
    )
    threads: int | None = _option(
        "The threads of torch and the kernels. By default, one for each physical core.",
        SAME,
        _number(
            ARITHMETIC,
            "Speed",
            "By default, the physical cores.",
            names=("--threads", "-t"),
            max=1024,
        ),
        _count,
        for_wrap=True,
        for_draft=True,
    )
    ctx_size: int | None = _option(
        "The longest prompt to accept. The budget must hold a context this long.",
        CHANGED,
        _number(
            CONTEXT, "Memory", "A context that the budget must hold.", names=("--ctx-size", "-c")
        ),
        _count,
    )
    kv_cache: str | None = _option(
        '"int8" rounds keys and values to 8 bits, and "inputs" keeps each layer\'s input instead '
        'where that is smaller; "inputs+int8" does both. "int8" changes answers.',
        CHANGED,
        Flag(
            DECODING,
            "Memory",
            "A smaller one: int8, which changes answers; inputs; inputs+int8.",
            "NAME",
        ),
    )
    quantize: str | None = _option(
        '"fp12", "q8_0", "q4_k", "q2_k" or "nf4": packs the weights once, into offload\'s cache. '
        '"fp12" keeps the answers of a bfloat16 checkpoint, in three quarters of its size. In '
        '"q8_0+q4_k", the second is for experts that `expert_profile` shows to be rare.',
        CHANGED,
        _speed(
            "fp12, which keeps bfloat16's answers; q8_0, q4_k, q2_k or nf4. With A+B, rarely used "
            "experts get B.",
            "NAME",
        ),
    )
    draft: PathName | None = _option(
        'A small model of the same vocabulary, an EAGLE-3 drafter, "ngram", or "mtp" for the '
        "checkpoint's own head. `generate` then checks several draft tokens in each pass, and "
        'gives the same text. The budgets hold the draft too. With device="cpu" and a `gpu` '
        "budget, only the draft is on the GPU. By default a head is used if it pays, and a server "
        'also drafts from long repeats in a text. "none" turns both off.',
        SAME,
        _speed("Guesses ahead: a small model, mtp, ngram or none. The text is the same.", "MODEL"),
        _names(f"a model's name or folder, '{MTP}', '{NGRAM}' or '{NO_DRAFT}'"),
    )
    profile: PathName | None = _option(
        "A file from `offload calibrate`. The neurons that a ReLU turns off are then skipped, and "
        "the answer is the same.",
        BY_FILES,
        _speed("From `offload calibrate`: needed to skip neurons.", "FILE", Path | None),
        _names("a path"),
    )
    sparsity: float | None = _option(
        "With a profile, the share of neurons to skip while decoding. It changes answers.",
        CHANGED,
        _speed(
            "With --profile, of the neurons to skip. It changes answers.", "SHARE", float | None
        ),
        _share,
    )
    expert_profile: PathName | None = _option(
        "For a mixture of experts, a small file that remembers which are used most. It is read if "
        "it exists, and written when the model is closed or the process ends. By default it is in "
        'the cache folder, if the experts do not all fit. "off" keeps none.',
        SAME,
        _speed("Where a mixture's most used experts are remembered, or off.", "FILE", Path | None),
        _names("a path"),
    )
    fuse: bool = _option(
        "False runs the model's own code for every token, with its own attention and sampling.",
        SAME,
        _speed(
            "--no-fuse decodes with the model's own code alone.",
            kind=bool,
            names=("--fuse/--no-fuse",),
        ),
        default=True,
        for_wrap=True,
        for_draft=True,
    )
    # The commands that answer many requests also take several, by their names.
    adapter: PathName | Mapping[str, PathName] | None = _option(
        "The folder or Hub id of a PEFT adapter to run with. The model is quantized as it was when "
        "the adapter was trained, and takes the adapter's added tokens and end tokens.",
        BY_FILES,
        Flag(
            ADAPTER,
            "Model",
            "A PEFT adapter's folder or Hub id, or a GGUF. Repeat it as NAME=DIR for several, of "
            "which a request's or a row's `model` chooses one.",
            "[NAME=]DIR",
            kind=list[str] | None,
        ),
        _names("a folder or a Hub id", str | os.PathLike | Mapping),
    )
    mmproj: PathName | None = _option(
        "For a GGUF: its vision projector's file, as a path or a name in the model's repository. "
        '"auto" takes the one beside the model, if any. The model is then of the class with both '
        "parts.",
        BY_FILES,
        Flag(
            IMAGES,
            "Model",
            "For a GGUF: its vision projector, auto or none. serve and --image look for one.",
            "FILE",
        ),
        _names("a file"),
    )
    image_pixels: int | None = _option(
        "A chat's larger images are scaled down to this many pixels. By default, 2048 by 2048.",
        CHANGED,
        _number(IMAGES, "Model", "Larger images are scaled down to this. By default, 4194304."),
        _count,
    )
    train: bool = _option(
        "Gives the model in training mode, with every weight trainable.", CHANGED, default=False
    )
    model_class: type | None = _option(
        "A model class or Auto class to use instead of the one that the config names. If the "
        "checkpoint lacks its head, that starts at random.",
        CHANGED,
    )
    ignore_mismatched_sizes: bool = _option(
        "A head whose size differs from the checkpoint's, as with another `num_labels`, starts at "
        "random. Any other tensor of the wrong size is still an error.",
        CHANGED,
        default=False,
    )

    # The rest mean what they do in `from_pretrained`.
    config: Any = _option(
        "A transformers config, or the name of a model whose config to use.",
        BY_FILES,
        _source("For a GGUF: the model whose config it needs.", "MODEL"),
    )
    revision: str | None = _option(
        "A branch, tag or commit on the Hub.",
        BY_FILES,
        _source("A branch, tag or commit on the Hub."),
    )
    trust_remote_code: bool = _option(
        "Runs Python code that comes with the model.",
        CHANGED,
        _source(
            "Run Python code that comes with the model.", kind=bool, names=("--trust-remote-code",)
        ),
        default=False,
        for_draft=True,
    )
    token: str | bool | None = _option("The token for the Hub.", SAME, for_draft=True)
    cache_dir: PathName | None = _option("The folder of the Hub's cache.", SAME, for_draft=True)
    local_files_only: bool | None = _option("Never asks the Hub.", SAME, for_draft=True)
    force_download: bool | None = _option("Downloads the files again.", SAME)
    subfolder: str | None = _option("The folder in the repository that has the model.", BY_FILES)
    variant: str | None = _option('A part of the weight files\' names, such as "fp16".', BY_FILES)
    use_safetensors: bool | None = _option("Takes only safetensors, or only pickles.", BY_FILES)
    gguf_file: str | None = _option(
        "The GGUF file to open.", BY_FILES, check=_names("a file's name", str)
    )
    quantization_config: Any = _option("A BitsAndBytesConfig, in place of `quantize`.", CHANGED)
    generation_config: Any = _option("A GenerationConfig, in place of the model's own.", CHANGED)
    attn_implementation: Any = _option("The attention that transformers builds.", SAME)
    key_mapping: Mapping[str, str] | None = _option("Renames the checkpoint's tensors.", CHANGED)
    device_map: Any = _option('"auto" or one device, in place of `device`.', SAME)
    max_memory: Mapping[Any, Size] | None = _option("Stands for `ram` and `gpu`.", SAME)

    # The keywords that are no option. Each must be a setting of the model's config.
    config_overrides: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, option in DECLARED.items():
            if option.check and getattr(self, name) is not None:
                option.check(name, getattr(self, name))

    @property
    def has_draft(self) -> bool:
        return self.draft not in (None, "", NO_DRAFT)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """Takes the keywords of `load`, among them transformers' other names for some options."""
        given = {name: value for name, value in keywords.items() if name in DECLARED}
        rest = {k: v for k, v in keywords.items() if k not in DECLARED and k not in _IGNORED}
        torch_dtype = rest.pop("torch_dtype", None)
        given["dtype"] = given.get("dtype") or torch_dtype
        bits = {name: True for name in ("load_in_4bit", "load_in_8bit") if rest.pop(name, None)}
        given["quantization_config"] = given.get("quantization_config") or bits or None
        if folders := parse_paths("offload_folder", rest.pop("offload_folder", None)):
            if parse_paths("scratch", given.get("scratch")) not in ((), folders):
                raise UsageError("offload_folder is another name for `scratch`. Give only one.")
            given["scratch"] = folders
        return cls(**given, config_overrides=rest)

    def given(self, effect: Effect | None = None) -> dict[str, Any]:
        """Returns the options that differ from their defaults, or those of them with this effect.
        A fingerprint of them therefore stays the same when a new option is declared."""
        return {
            name: getattr(self, name)
            for name, option in DECLARED.items()
            if effect in (None, option.effect) and getattr(self, name) != option.default
        }


DECLARED: dict[str, Option] = {
    each.name: each.metadata[Option] for each in fields(Options) if each.metadata
}
