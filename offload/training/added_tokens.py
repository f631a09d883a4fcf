"""Gives a model the size of vocabulary that its adapter was trained with."""

from typing import Any

import torch

from offload.base.errors import CheckpointError
from offload.engine.runtime import runtime_of
from offload.integrations.quiet import quiet_transformers
from offload.loading.adapter_files import AdapterFiles

_PREFIX = "base_model.model."
# What follows a module's path in the name of an adapter's tensor that holds all of its rows.
_WHOLE = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
# The same for LoRA's factors, each with its axis that runs over the vocabulary.
_FACTORS = {"lora_embedding_A": 1, "lora_B.weight": 0}


def resize_for_adapter(model: Any, name: str, config: Any, shapes: dict[str, torch.Size]) -> None:
    """Resizes the vocabulary to the adapter's tensor `shapes`, if they fill the new rows."""
    tables = _vocabulary_tables(model)
    if not tables:
        return
    own_size = len(next(iter(tables.values())).weight)
    sizes, whole = [], set()
    trained = {path: _trained_tokens(config, path, model) for path in tables}
    for path, module in tables.items():
        for suffix, axis in (dict.fromkeys(_WHOLE, 0) | _FACTORS).items():
            if shape := shapes.get(f"{_PREFIX}{path}.{suffix}"):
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
    _resize(model, size, max(module.weight.nbytes for module in tables.values()))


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
    if indices is None and (indices := getattr(config, "token_indices", None)):
        targets = config.target_modules
        if targets:
            indices = dict.fromkeys([targets] if isinstance(targets, str) else targets, indices)
    if isinstance(indices, dict):
        return [index for end, each in indices.items() if path.endswith(end) for index in each]
    is_embeddings = model.get_submodule(path) is model.get_input_embeddings()
    return list(indices) if indices and is_embeddings else []


def _resize(model: Any, size: int, table_bytes: int) -> None:
    """transformers makes each new table in memory, beside a copy of the old one."""
    ledger, client = runtime_of(model).parts.activation_budget.ledger, object()
    ledger.claim(client, 2 * table_bytes, "Resizing the embeddings for the adapter")
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), quiet_transformers():
            model.resize_token_embeddings(size, mean_resizing=False)
    finally:
        ledger.disclaim(client)
