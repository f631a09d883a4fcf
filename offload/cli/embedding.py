"""Starts the batch with which `serve` answers for an embedding model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from offload.base.errors import UsageError
from offload.cli.groups import open_model
from offload.cli.output import note

if TYPE_CHECKING:
    from offload.decoding.batching.batcher import Batcher
    from offload.loading.inspection import Inspection
    from offload.serving.service import Service

_NO_LIMIT = 10**9  # A tokenizer without a limit gives a larger number than this.


def is_embedding_model(inspection: "Inspection") -> bool:
    from offload.loading.pooling import MODULES

    return inspection.source.folder.fetch(MODULES) is not None


def start_embedding(
    inspection: "Inspection", batch_size: int | None
) -> tuple[Any, "Service", "Batcher"]:
    """Loads the model's network without any head that its config names."""
    from offload import api
    from offload.chat.template import ChatTemplate
    from offload.decoding.batching.embedding import Embedder
    from offload.loading.planning import plan_load
    from offload.loading.pooling import Pooling, network_class
    from offload.serving.apis.embeddings import EmbeddingService

    if inspection.config.is_encoder_decoder or inspection.options.adapter:
        raise UsageError("serve embeds with neither an encoder-decoder nor an adapter.")
    pooling = Pooling(inspection.source.folder)
    options = replace(inspection.options, model_class=network_class(inspection.source))
    inspection = open_model(inspection.model, options)
    context = _context_of(inspection, pooling.most_tokens)
    template = ChatTemplate(inspection.tokenizer, [], context)
    load_plan = plan_load(inspection)
    costs = load_plan.pass_seconds()
    note(load_plan.report())
    model = api.start(load_plan)
    embedder = Embedder(model, costs, pooling, batch_size)
    return model, EmbeddingService(model, template, pooling, embedder.memory), embedder


def _context_of(inspection: "Inspection", declared: int | None) -> int:
    """Returns the most tokens of a text. `--ctx-size` can only lower that."""
    positions = getattr(inspection.config.get_text_config(), "max_position_embeddings", None)
    limits = (declared or inspection.tokenizer.model_max_length, positions, inspection.context)
    context = min(each for each in limits if each and each > 0)
    if context > _NO_LIMIT:
        raise UsageError(f"{inspection.name} does not say how long a text may be. Give --ctx-size.")
    return int(context)
