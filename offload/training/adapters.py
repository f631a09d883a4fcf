"""Loads a PEFT adapter into an offloaded model."""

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
from offload.loading.adapter_files import AdapterFiles, with_end_tokens
from offload.tensor.offloaded import OffloadedTensor
from offload.training.added_tokens import require_rows_for_tokens, resize_for_adapter

# These act only through PEFT's wrapper, which prepares each call for them. The first are settings
# of LoRA, and the others are types of adapter.
_WRAPPED_SETTINGS = {
    "alora_invocation_tokens": "an activated LoRA",
    "arrow_config": "an Arrow router",
}
_WRAPPED_TYPES = ("XLORA", "POLY", "SHADOW")
_TASKS_WITH_A_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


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
    """Returns PEFT's config, or refuses the adapter. Call it before the model is loaded."""
    with _explained(adapter):
        config = require_peft().PeftConfig.from_pretrained(str(adapter.download()))
    if kind := _kind_that_needs_the_wrapper(config):
        raise UsageError(f"{adapter.name} is {kind}. Use it through PEFT's PeftModel.")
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
    """Returns PEFT's wrapper. The model itself gets the adapter too, and its end tokens."""
    peft, source, folder = require_peft(), adapter.name, str(adapter.download())
    config = read_adapter_config(adapter)
    if config.task_type in _TASKS_WITH_A_HEAD and model.can_generate():
        raise CheckpointError(
            f"The adapter {source} has the task_type {peft.TaskType(config.task_type).value}, and "
            f"{type(model).__name__} has no head for that. Load it in Python, with model_class=."
        )
    with _explained(adapter):
        tensors = peft.load_peft_weights(folder, device="cpu")
        stored = {name: tensor.shape for name, tensor in tensors.items()}
        del tensors  # PEFT reads them again.
        resize_for_adapter(model, source, config, stored)
        require_rows_for_tokens(model, adapter)
        with warnings.catch_warnings():
            # These are warnings about merging, which offload does itself.
            warnings.filterwarnings("ignore", ".*`tie_word_embeddings=True`")
            adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    placed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    # PEFT skips the tensors for which a model has no place. An adapter may also hold some of the
    # model's own, such as its embeddings.
    own = {name.replace(".default", "") for name in adapted.state_dict()}
    if differing := sorted((stored.keys() - placed.keys() - own) | (placed.keys() - stored.keys())):
        raise CheckpointError(
            f"The adapter {source} was made for another model: only one of them has {differing[0]}."
        )
    nbytes = sum(each.nbytes for each in placed.values() if type(each) is not OffloadedTensor)
    runtime_of(model).parts.activation_budget.ledger.claim(object(), nbytes, "The adapter")
    tokenizer = adapter.own_tokenizer
    if tokenizer is not None and model.can_generate():
        declared = declared_end_tokens(model.generation_config, model.config, tokenizer)
        ends = ChatTemplate(tokenizer, declared).usual_end_tokens
        model.generation_config = with_end_tokens(model.generation_config, ends)
    return adapted


@contextmanager
def _explained(adapter: AdapterFiles) -> Iterator[None]:
    try:
        yield
    except OffloadError:
        raise
    except Exception as error:  # PEFT has no exception of its own
        message = f"Cannot load the adapter {adapter.name}: {one_line(error)}"
        raise CheckpointError(message) from error
