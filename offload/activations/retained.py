"""Claims what `generate` holds between passes: encoder outputs, and what it was asked to keep."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from offload.activations.budget import ActivationBudget
from offload.activations.footprint import Call, Footprint
from offload.activations.generation import Generation

_ATTENTION_COPIES = 3  # copies of one layer's scores while they are computed


class RetainedOutputs:
    """A claim that grows through one call of `generate`, and ends with it."""

    def __init__(self, activation_budget: ActivationBudget, footprint: Footprint) -> None:
        self._activation_budget, self._footprint = activation_budget, footprint
        self.generations = 0  # how many calls of `generate` have begun
        self._bytes = self._returned = 0
        self._score_copies: int | None = None  # None outside `generate`

    def reset(self) -> None:
        """Ends the claim, since the results of a call that has returned are the caller's."""
        self._bytes = self._returned = 0
        self._score_copies = None
        self._activation_budget.note_answering(False)
        self._activation_budget.ledger.disclaim(self)

    def begin_generation(self, model: Any, inputs: Any, setting: Callable[[str], Any]) -> None:
        self.generations += 1
        kept = bool(setting("output_scores")) + bool(setting("output_logits"))
        self._score_copies = kept if setting("return_dict_in_generate") else 0
        if not model.config.is_encoder_decoder or not torch.is_tensor(inputs) or inputs.ndim < 2:
            return
        # The encoder's output is repeated for each beam before the decoder's first pass.
        footprint, itemsize, source = self._footprint, model.dtype.itemsize, self._length(inputs)
        rows = len(inputs) * max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
        repeated = rows * source * footprint.hidden * itemsize
        first_step = footprint.pass_bytes(Call(rows, 1, source_length=source), 1, itemsize)
        first_step += footprint.matmul(rows * source, footprint.hidden, footprint.hidden, itemsize)
        encoding = footprint.activations(Call(len(inputs), source), source, itemsize)
        self._activation_budget.clear_for(
            repeated + max(first_step, encoding), f"An input of {rows} x {source} tokens"
        )
        self._add(repeated)

    def add_encoding(self, encoder: Any, inputs: torch.Tensor, options: dict[str, Any]) -> None:
        footprint, length = self._footprint, self._length(inputs)
        layers = getattr(getattr(encoder, "config", None), "num_hidden_layers", footprint.layers)
        per_token = 0
        if options.get("output_attentions"):
            per_token += (layers + _ATTENTION_COPIES) * footprint.heads * length
        if options.get("output_hidden_states"):
            per_token += (layers + 1) * footprint.hidden
        self._add(len(inputs) * length * per_token * next(encoder.parameters()).itemsize)

    def add_step(self, call: Call, itemsize: int) -> None:
        """Claims, before a pass, what the last one returned and this one's scores."""
        if self._score_copies is None:
            return
        footprint = self._footprint
        kept = self._score_copies * call.batch * footprint.vocabulary * 4
        self._add(kept + (self._returned if self._activation_budget.is_answering else 0))
        if kept and not footprint.is_on_gpu:  # They pin the holes that each step's sampling leaves.
            step = footprint.outputs(call, call.length, itemsize)
            self._activation_budget.governor.trim_unless_room(self._activation_budget, step)
        plain = replace(call, keeps_hidden_states=False, keeps_attentions=False)
        sizes = [footprint.outputs(each, call.length, itemsize) for each in (call, plain)]
        self._returned = sizes[0] - sizes[1]
        self._activation_budget.note_answering(True)

    def bytes_to_come(self, job: Generation, setting: Callable[[str], Any], itemsize: int) -> int:
        """Returns what this call of `generate` has yet to claim, if it runs to its limit."""
        footprint, steps = self._footprint, job.steps
        total = (self._score_copies or 0) * steps * job.sequences * footprint.vocabulary * 4
        plain = Call(job.sequences, job.total)
        whole = replace(
            plain,
            keeps_hidden_states=bool(setting("output_hidden_states")),
            keeps_attentions=bool(setting("output_attentions")),
        )
        sizes = [footprint.outputs(each, job.total, itemsize) for each in (whole, plain)]
        return max(0, total + sizes[0] - sizes[1] - self._bytes)

    def _length(self, inputs: torch.Tensor) -> int:
        is_fixed = inputs.is_floating_point() and inputs.shape[-1] != self._footprint.hidden
        return self._footprint.encoder_length if is_fixed else inputs.shape[1]

    def _add(self, nbytes: int) -> None:
        if nbytes:
            self._bytes += nbytes
            hint = ", or ask `generate` to return less"
            self._activation_budget.ledger.claim(self, self._bytes, "What this call returns", hint)
