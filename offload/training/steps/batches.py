"""The examples of one pass, as the model takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from offload.training.data.corpus import IGNORED, Corpus


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The sequences of some examples, each in a padded row, or all end to end in one."""

    corpus: Corpus
    examples: Sequence[int]
    inputs: dict[str, torch.Tensor]  # the model's keywords, with the labels
    lengths: list[int]  # the tokens of each sequence

    @classmethod
    def padded(cls, corpus: Corpus, examples: Sequence[int]) -> "MicroBatch":
        inputs = corpus.batch(examples)
        is_real = inputs.get("attention_mask", inputs["input_ids"] >= 0)
        return cls(corpus, examples, inputs, is_real.sum(1).tolist())

    @property
    def has_padding(self) -> bool:
        return "attention_mask" in self.inputs

    def packed(self) -> "MicroBatch":
        """Returns the sequences in one row. No token predicts the first of the next sequence."""
        is_real = self.inputs["attention_mask"].bool()
        positions = (is_real.cumsum(1) - 1)[is_real]
        labels = self.inputs["labels"][is_real].masked_fill(positions == 0, IGNORED)
        row = {"input_ids": self.inputs["input_ids"][is_real], "labels": labels}
        row["position_ids"] = positions
        return replace(self, inputs={name: each[None] for name, each in row.items()})

    def sum_by_sequence(self, values: torch.Tensor) -> torch.Tensor:
        """Sums values that have the shape of the labels, and that are zero at any padding."""
        if len(values) == len(self.lengths):
            return values.sum(1)
        return torch.stack([each.sum() for each in values[0].split(self.lengths)])
