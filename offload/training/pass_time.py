"""Predicts the seconds for which a training pass computes, without any waiting."""

from typing import NamedTuple

from offload.hybrid.planning.cost import MatrixWork
from offload.hybrid.planning.needs import Needs
from offload.machine.rates import Rates
from offload.memory.paging.page import Role
from offload.training.blocks import Saving
from offload.training.needs import Batch, TrainingNeeds

_OUTSIDE_MATMULS = 1.25  # on a GPU: norms, activations and the loss
# These were checked on two cores, against full and LoRA runs of dense models and of mixtures.
_ACTIVATION_READS = 11  # A model's own code takes as long as reading its results so many times.
_LOGIT_READS = 6  # the same for the loss, each time that it goes over the logits in float32
_STEPS_FOR_A_MATMUL = 12  # the Python around each use of a matrix, in the probe's steps
_FLOAT32_SLOWDOWN = 2  # of attention and of adapters, beside a large matmul


class _Uses(NamedTuple):
    """How many times a pass multiplies by a matrix, with its gradient counted as a time."""

    frozen: int
    trained: int


def gpu_pass_seconds(
    model: Needs, needs: TrainingNeeds, batch: Batch, saving: Saving, flops: float
) -> float:
    experts = (e.top_k * e.nbytes / e.itemsize for e in model.experts.layers if e.is_decoding)
    multiplied = sum(each.length / each.itemsize for each in model.matrices) + sum(experts)
    matmuls = 3 - saving.matmuls + (1 - needs.frozen_share) if batch.has_backward else 2
    flop = 2 * batch.tokens * matmuls * multiplied + _attention_flop(model, batch, saving)
    return _OUTSIDE_MATMULS * flop / flops


def cpu_pass_seconds(
    model: Needs, needs: TrainingNeeds, batch: Batch, saving: Saving, rates: Rates, flops: float
) -> float:
    """`flops` is the rate of torch's matmul, which takes the trained weights."""
    tiles = -(-batch.tokens // batch.tile_tokens)

    def uses(is_saved: bool) -> _Uses:
        return _Uses(3 - is_saved, 4 - is_saved) if batch.has_backward else _Uses(2, 2)

    def seconds_of(matrix: MatrixWork, tokens: int, times: _Uses) -> float:
        frozen = matrix.length * matrix.cpu_seconds(rates, tokens)
        # A master is read, and cast unless the activations are float32 too.
        moved = 4 + 2 * batch.itemsize * (batch.itemsize < 4)
        trained = matrix.length / matrix.itemsize * (2 * tokens / flops + moved / rates.ram)
        share = needs.frozen_share
        return share * times.frozen * frozen + (1 - share) * times.trained * trained

    # A frozen head's gradient comes with the loss, and a trained head is computed again.
    head = _Uses(2, 4 if batch.has_backward else 2)
    matmuls = tiles * sum(
        seconds_of(each, batch.tile_tokens, head if each.is_head else uses(saving.matmuls))
        for each in model.matrices
    )
    for layer in (each for each in model.experts.layers if each.is_decoding):
        used = layer.experts * _used_share(layer.experts, layer.top_k, batch.tile_tokens)
        tokens = round(batch.tile_tokens * layer.top_k / used)
        times = uses(saving.matmuls or saving.experts)
        matmuls += tiles * used * sum(seconds_of(each, tokens, times) for each in layer.matrices)

    runs = 4 if batch.has_backward else 2  # A backward pass takes as long as two forward ones.
    small = _attention_flop(model, batch, saving) + 2 * runs * batch.tokens * needs.adapter_weights
    logits = 4 * needs.footprint.vocabulary * (2 - needs.frozen_share)
    moved = _ACTIVATION_READS * runs * model.activation_traffic + _LOGIT_READS * logits
    moved *= batch.tokens
    # Saved activations are copied in and out. Paged factors are read twice, as is their gradient.
    moved += 4 * needs.pages(batch, saving)[Role.ACTIVATIONS] / batch.together
    moved += 4 * needs.paged_bytes * needs.frozen_share
    python = _STEPS_FOR_A_MATMUL * runs * len(model.matrices) * rates.step_seconds
    return matmuls + _FLOAT32_SLOWDOWN * small / flops + moved / rates.ram + python


def _used_share(experts: int, top_k: int, tokens: int) -> float:
    """Returns the share of a layer's experts that so many tokens use, if they choose evenly."""
    return 1 - (1 - top_k / experts) ** tokens


def _attention_flop(model: Needs, batch: Batch, saving: Saving) -> float:
    # Backward has five matmuls, where a forward pass has two.
    runs = 4.5 - saving.attention if batch.has_backward else 2
    return runs * batch.tokens * sum(each.flops(batch.length) for each in model.attention)
