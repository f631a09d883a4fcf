"""Loads a PEFT adapter into an offloaded model, with the vocabulary that it was trained with."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from offload.base.errors import CheckpointError, OffloadError, UsageError, one_line
from offload.chat.end_tokens import declared_end_tokens
from offload.chat.template import ChatTemplate
from offload.engine.runtime import runtime_of
from offload.integrations.peft_patches import keep_ranks_of_stacks
from offload.integrations.quiet import quiet_transformers
from offload.loading.adapter_files import AdapterFiles, with_end_tokens
from offload.tensor.offloaded import OffloadedTensor

# These act only through PEFT's wrapper, which prepares each call for them. The first are settings
# of LoRA, and the others are types of adapter.
_WRAPPED_SETTINGS = {
    "alora_invocation_tokens": "an activated LoRA",
    "arrow_config": "an Arrow router",
}
_WRAPPED_TYPES = ("XLORA", "POLY", "SHADOW")
_TASKS_WITH_A_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
PREFIX = "base_model.model."
# What follows a module's path in the name of an adapter's tensor that holds all of its rows.
_WHOLE = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
# The same for LoRA's factors, each with its axis that runs over the vocabulary.
_FACTORS = {"lora_embedding_A": 1, "lora_B.weight": 0}


@functools.cache
def require_peft() -> Any:
    """Returns PEFT with all that its first use imports, so that a budget can count that."""
    try:
        import peft
    except ImportError:
        raise UsageError("Adapters need PEFT: pip install peft.") from None
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
        peft.get_peft_model(nn.Sequential(nn.Linear(1, 1)), peft.LoraConfig(target_modules=["0"]))
    return peft


def read_adapter_config(adapter: AdapterFiles) -> Any:
    """Returns PEFT's config, or refuses the adapter. Call it before the model is loaded. A GGUF has
    none."""
    if adapter.gguf:
        return None
    with explained(adapter):
        config = require_peft().PeftConfig.from_pretrained(str(adapter.download()))
    if kind := _kind_that_needs_the_wrapper(config):
        raise UsageError(f"{adapter.name} is {kind}. Use it through PEFT's PeftModel.")
    keep_ranks_of_stacks(config)
    return config


def _kind_that_needs_the_wrapper(config: Any) -> str | None:
    if config.is_prompt_learning:
        return "a learned prompt"
    for name, kind in _WRAPPED_SETTINGS.items():
        if getattr(config, name, None):
            return f"{kind} ({name})"
    types = (f"of the type {each}" for each in _WRAPPED_TYPES if config.peft_type == each)
    return next(types, None)


def load_adapter(model: Any, adapter: AdapterFiles) -> Any:
    """Returns PEFT's wrapper. The model itself gets the adapter too, and its end tokens. It is
    not for training, so the factors take the model's dtype."""
    peft, source, folder = require_peft(), adapter.name, str(adapter.download())
    config = read_adapter_config(adapter)
    if config.task_type in _TASKS_WITH_A_HEAD and model.can_generate():
        raise CheckpointError(
            f"The adapter {source} has the task_type {peft.TaskType(config.task_type).value}, and "
            f"{type(model).__name__} has no head for that. Load it in Python, with model_class=."
        )
    with explained(adapter):
        tensors = peft.load_peft_weights(folder, device="cpu")
        stored = {name: tensor.shape for name, tensor in tensors.items()}
        del tensors  # PEFT reads them again.
        _resize_for_adapter(model, source, config, stored)
        require_rows_for_tokens(model, adapter)
        with warnings.catch_warnings(record=True) as caught:
            # These are warnings about merging, which offload does itself.
            warnings.filterwarnings("ignore", ".*`tie_word_embeddings=True`")
            warnings.filterwarnings("always", "Found missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(
                model, folder, config=config, torch_device="cpu", autocast_adapter_dtype=False
            )
    placed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    # PEFT skips the tensors for which a model has no place. An adapter may also hold some of the
    # model's own, such as its embeddings.
    own = {name.replace(".default", "") for name in adapted.state_dict()}
    if differing := sorted((stored.keys() - placed.keys() - own) | (placed.keys() - stored.keys())):
        raise CheckpointError(
            f"The adapter {source} was made for another model: only one of them has {differing[0]}."
        )
    for warning in caught:
        if str(warning.message).startswith("Found missing adapter keys"):
            _restore_factors(placed, folder)
        else:
            warnings.warn(warning.message, stacklevel=1)
    nbytes = sum(each.nbytes for each in placed.values() if type(each) is not OffloadedTensor)
    runtime_of(model).parts.activation_budget.ledger.claim(object(), nbytes, "The adapter")
    if model.can_generate():
        model.generation_config = with_usual_end_tokens(model.generation_config, model, adapter)
    return adapted


def _restore_factors(placed: dict[str, torch.Tensor], folder: str) -> None:
    """PEFT renames an adapter's tensors as transformers does those of an old checkpoint. In some
    models, such as Laguna, that drops factors whose names were right."""
    with torch.no_grad():
        for name, each in require_peft().load_peft_weights(folder, device="cpu").items():
            if ".lora_" in name and name in placed:
                placed[name].copy_(each)


def with_usual_end_tokens(generation_config: Any, model: Any, adapter: AdapterFiles) -> Any:
    """Returns a generation config that also stops where the adapter's own template ends a turn."""
    if (tokenizer := adapter.own_tokenizer) is None:
        return generation_config
    declared = declared_end_tokens(generation_config, model.config, tokenizer)
    return with_end_tokens(generation_config, ChatTemplate(tokenizer, declared).usual_end_tokens)


@contextmanager
def explained(adapter: AdapterFiles) -> Iterator[None]:
    """Turns a library's error into one that names the adapter."""
    try:
        yield
    except OffloadError:
        raise
    except Exception as error:  # PEFT has no exception of its own
        message = f"Cannot load the adapter {adapter.name}: {one_line(error)}"
        raise CheckpointError(message) from error


def _resize_for_adapter(model: Any, name: str, config: Any, shapes: dict[str, torch.Size]) -> None:
    """Resizes the vocabulary to the adapter's tensor `shapes`, if they fill the new rows."""
    tables = _vocabulary_tables(model)
    if not tables:
        return
    own_size = len(next(iter(tables.values())).weight)
    sizes, whole = [], set()
    trained = {path: _trained_tokens(config, path, model) for path in tables}
    for path, module in tables.items():
        for suffix, axis in (dict.fromkeys(_WHOLE, 0) | _FACTORS).items():
            if shape := shapes.get(f"{PREFIX}{path}.{suffix}"):
                sizes.append(shape[axis])
                if suffix in _WHOLE:
                    whole.add(id(module.weight))
    last_trained = max((index for each in trained.values() for index in each), default=0)
    size = max(sizes, default=max(own_size, last_trained + 1))
    if size == own_size:
        return
    for path, module in tables.items():
        tied = (other for other in tables if tables[other].weight is module.weight)
        known = {index for other in tied for index in trained[other]}
        if id(module.weight) not in whole and not known.issuperset(range(own_size, size)):
            raise CheckpointError(
                f"The adapter {name} was trained with {size} tokens, where the model has "
                f"{own_size}, and it lacks their rows of {path}. Save it again with "
                "save_embedding_layers=True."
            )
    with torch.random.fork_rng(devices=[]), quiet_transformers():
        model.resize_token_embeddings(size, mean_resizing=False)


def require_rows_for_tokens(model: Any, adapter: AdapterFiles) -> None:
    """Refuses an adapter that adds a token for which the resized model has no row."""
    for path, table in _vocabulary_tables(model).items():
        if added := adapter.tokens_added_from(len(table.weight)):
            raise CheckpointError(
                f"The tokenizer of the adapter {adapter.name} adds {added[0]!r}, for which neither "
                f"the adapter nor the model has a row in {path}. Resize the embeddings before "
                "training, and save the adapter with save_embedding_layers=True."
            )


def _vocabulary_tables(model: Any) -> dict[str, Any]:
    """Returns the embeddings and the head by their paths, if they have a row for each token."""
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        return {}
    if not isinstance(embeddings, torch.nn.Embedding):
        return {}
    paths = {module: path for path, module in model.named_modules()}
    head = model.get_output_embeddings()
    has_head = isinstance(head, torch.nn.Linear) and len(head.weight) == len(embeddings.weight)
    return {paths[each]: each for each in ([embeddings, head] if has_head else [embeddings])}


def _trained_tokens(config: Any, path: str, model: Any) -> list[int]:
    """Returns the rows of this module that the adapter replaces one by one."""
    indices = getattr(config, "trainable_token_indices", None)
    if indices is None:
        indices = getattr(config, "token_indices", None)
        if indices and (targets := config.target_modules):
            indices = dict.fromkeys([targets] if isinstance(targets, str) else targets, indices)
    if isinstance(indices, dict):
        return [index for end, each in indices.items() if path.endswith(end) for index in each]
    is_embeddings = model.get_submodule(path) is model.get_input_embeddings()
    return list(indices) if indices and is_embeddings else []
