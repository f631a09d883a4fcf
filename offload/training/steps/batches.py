"""The examples of one pass, as the model takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from offload.training.data.corpus import Corpus


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The sequences of some examples, each in a padded row."""

    corpus: Corpus
    examples: Sequence[int]
    inputs: dict[str, torch.Tensor]  # the model's keywords, with the labels
    lengths: list[int]  # the tokens of each sequence

    @classmethod
    def padded(cls, corpus: Corpus, examples: Sequence[int]) -> "MicroBatch":
        inputs = corpus.batch(examples)
        is_real = inputs.get("attention_mask", inputs["input_ids"] >= 0)
        return cls(corpus, examples, inputs, is_real.sum(1).tolist())

    def sum_by_sequence(self, values: torch.Tensor) -> torch.Tensor:
        """Sums values that have the shape of the labels, and that are zero at any padding."""
        return values.sum(1)
