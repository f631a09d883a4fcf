"""One operation of a recurrent layer, for the CPU or a GPU. csrc/kernels/recurrent.h has each."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor


class Kind(IntEnum):
    CONVOLUTION = 0
    DELTA_RULE = 1
    STATE_SPACE = 2
    GATED_NORM = 3
    LINEAR_ATTENTION = 4


class NormGating(NamedTuple):
    """The form of a gated RMS norm. csrc/kernels/recurrent_kernels.h explains the fields."""

    epsilon: float
    gates_first: bool
    is_sigmoid: bool


class RecurrentCall(NamedTuple):
    """One operation with its operands. Running it updates the state in place."""

    kind: Kind
    inputs: tuple[Tensor | None, ...]
    state: Tensor | None
    settings: tuple[float, ...]
    dtype: torch.dtype  # of the output

    def new_output(self) -> Tensor:
        like = self.inputs[2 if self.kind in (Kind.DELTA_RULE, Kind.LINEAR_ATTENTION) else 0]
        assert like is not None
        return like.new_empty(like.shape, dtype=self.dtype)

    def new_state(self) -> Tensor:
        """Returns the zeros from which a delta rule or a linear attention starts."""
        key, value = self.inputs[1:3]
        assert key is not None
        assert value is not None
        batch, _, heads, columns = value.shape
        return value.new_zeros((batch, heads, key.shape[3], columns), dtype=torch.float32)
