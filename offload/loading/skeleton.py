"""Builds a transformers model whose parameters are offloaded tensors, without reading a weight.

transformers resolves the names itself: it runs its usual conversions, on tensors that record them.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from offload.base.collector import without_collection
from offload.base.errors import CheckpointError, UsageError
from offload.base.sizes import MB, format_size
from offload.integrations.quiet import quiet_transformers
from offload.loading.failures import failing_as
from offload.loading.new_heads import NewHead, is_of_head
from offload.storage.folder import Folder
from offload.tensor.context import TensorContext
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Conversion

# Published checkpoints omit these, and only training reads them.
_TRAINING_ONLY = ("masked_spec_embed",)
_OF_HEAD = "eh_proj.weight"
# A model may compute missing tensors of up to this many bytes in all, such as sinusoidal tables.
MOST_COMPUTED_BYTES = 64 * MB


class Skeleton(NamedTuple):
    """A frozen model whose parameters are offloaded tensors."""

    model: Any
    context: TensorContext
    trainable: frozenset[str] = frozenset()  # the parameters that transformers would train
    random: frozenset[str] = frozenset()  # the tensors of a new head


@without_collection()
def build(
    model_class: Any,
    config: Any,
    folder: Folder,
    make_tensors: Callable[[TensorContext], dict[str, torch.Tensor]],
    context: TensorContext,
    options: dict[str, Any],
    is_strict: bool,
    new_head: NewHead,
) -> Skeleton:
    """A tensor that the model has no place for is an error if it `is_strict`, or else a warning."""
    with (
        failing_as(f"transformers cannot build {model_class.__name__} from {folder.name}"),
        context.recording(),
        quiet_transformers(),
        _BoundInitialisation(),
        torch.random.fork_rng([]),
    ):
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=make_tensors(context),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,
            **options,
        )
        random_state = torch.get_rng_state()
    if is_strict and (unknown := report["unexpected_keys"]):
        raise CheckpointError(f"The head in {folder.name} has the unknown tensor {_some(unknown)}.")
    mismatched = {key for key, *_ in report["mismatched_keys"]}
    random = new_head.keys(model, set(report["missing_keys"]), mismatched)
    _check_report(folder.name, model, report, random)
    if random and context.has_data:  # Builds without data are only for the plan.
        torch.set_rng_state(random_state)
        logging.getLogger("offload").warning(
            f"{type(model).__name__} gets a new head, since {folder.name} has none that fits. "
            f"These start at random, and need training: {', '.join(sorted(random))}."
        )
    trainable = frozenset(key for key, each in model.named_parameters() if each.requires_grad)
    model.requires_grad_(False)
    model.name_or_path = model.config.name_or_path = folder.source()[0]
    return Skeleton(model, context, trainable, random)


def _check_report(name: str, model: Any, report: dict[str, Any], random: frozenset[str]) -> None:
    for key, stored, expected in sorted(report["mismatched_keys"]):
        if key in random:
            continue
        remedy = "The config and the weights do not belong together."
        if is_of_head(model, key):
            remedy = "For a new head of that size, pass ignore_mismatched_sizes=True."
        raise CheckpointError(
            f"{name} stores {key} with the shape {list(stored)}, and its config calls for "
            f"{list(expected)}. {remedy}"
        )
    if any(each.is_meta for key, each in model.named_parameters() if key in random):
        raise UsageError(
            f"The new head of {type(model).__name__} would be held in memory, and takes over "
            f"{format_size(MOST_COMPUTED_BYTES)}. Give it fewer labels."
        )
    missing = {key for key in report["missing_keys"] if not key.endswith(_TRAINING_ONLY)} - random
    missing.update(key for key, parameter in model.named_parameters() if parameter.is_meta)
    if missing:
        raise CheckpointError(
            f"{name} lacks {_some(missing)}, which {type(model).__name__} needs. The checkpoint "
            "is incomplete, or was saved from another class (see `model_class`)."
        )
    for key, parameter in model.named_parameters():
        is_offloaded = isinstance(parameter, OffloadedTensor)
        origin = parameter.offloaded_storage.origin if is_offloaded else None
        for source in origin.inputs if isinstance(origin, Conversion) else ():
            if parameter.is_floating_point() and not source.is_floating_point():
                raise CheckpointError(
                    f"{name} stores {key} as {source.dtype}, where a float belongs. If it is "
                    "quantized, config.json needs the quantization_config that came with it."
                )
    # A layer with this projection is a draft head, which is loaded apart.
    unexpected = report["unexpected_keys"]
    heads = tuple(key.removesuffix(_OF_HEAD) for key in unexpected if key.endswith(f".{_OF_HEAD}"))
    if unused := [key for key in unexpected if not key.startswith(heads)]:
        logging.getLogger("offload").warning(
            f"{type(model).__name__} does not use {_some(unused)} of {name}."
        )


def _some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class _BoundInitialisation(TorchFunctionMode):
    """transformers fills missing weights with random ones before it reports them. Past
    MOST_COMPUTED_BYTES they stay on the meta device instead."""

    def __init__(self) -> None:
        super().__init__()
        self._allocated = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty_like and args and type(args[0]) is torch.nn.Parameter:
            self._allocated += args[0].nbytes
            if args[0].is_meta and self._allocated > MOST_COMPUTED_BYTES:
                return func(args[0])
        return func(*args, **(kwargs or {}))
