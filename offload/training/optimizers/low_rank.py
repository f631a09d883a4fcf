"""Adam on a projection of each gradient: GaLore (Zhao et al., 2024) and APOLLO (Zhu et al., 2024).

A matrix's shorter side is projected, so each line of its longer side has `rank` moments.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from offload.base.errors import UsageError
from offload.integrations.model_facts import output_head
from offload.memory.paging import pager
from offload.tensor.offloaded import OffloadedTensor
from offload.training.needs import UpdateNeeds
from offload.training.optimizers.adamw import MOMENTS, update_whole, whole_moments
from offload.training.optimizers.base import Group, PagedOptimizer, Parameters, trained_parameters
from offload.training.optimizers.state import Kind, Shaped
from offload.training.optimizers.target import Target

_LOW_COPIES = 6  # copies of a projected gradient, while its moments are updated
_SQUARE_COPIES = 5  # a Gram matrix, a band of rows, the eigenvectors, and the solver's two
_MOST_GROWTH = 1.01  # the factor by which the norm of APOLLO's update may grow in a step
_TINY = 1e-8


class Matrices(NamedTuple):
    """The shape of a parameter as it is stored. A stack of experts has several matrices."""

    number: int
    rows: int
    columns: int

    @property
    def is_tall(self) -> bool:
        return self.rows >= self.columns

    @property
    def short(self) -> int:
        return min(self.rows, self.columns)

    @property
    def long(self) -> int:
        return max(self.rows, self.columns)

    def pieces(self, first: int, *parts: torch.Tensor) -> Iterator[tuple[Any, ...]]:
        """Cuts the parts that start at this element into each matrix's number, rows and pieces."""
        flat = [each.view(-1, self.columns) for each in parts]
        start = row = first // self.columns
        while (done := row - start) < len(flat[0]):
            matrix, own = divmod(row, self.rows)
            count = min(self.rows - own, len(flat[0]) - done)
            yield matrix, slice(own, own + count), *(each[done : done + count] for each in flat)
            row += count


class LowRankOptimizer(PagedOptimizer):
    """Vectors, matrices too narrow to gain, and groups with a `rank` of None get plain AdamW. So do
    a model's embeddings and head, when the optimizer is given the model."""

    def __init__(self, params: Parameters, defaults: Group, max_grad_norm: float | None) -> None:
        if isinstance(params, nn.Module):
            trained, whole = trained_parameters(params), unprojected(params)
            params = [
                {"params": [each for each in trained if each not in whole]},
                {"params": [each for each in trained if each in whole], "rank": None},
            ]
        super().__init__(params, defaults, max_grad_norm)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        counts = ["update_proj_gap"] if group["rank"] is None else ["update_proj_gap", "rank"]
        for name in counts:
            if type(group[name]) is not int or group[name] < 1:
                raise UsageError(f"{name} must be a positive whole number, not {group[name]!r}.")
        scale = group["scale"]
        if not (scale is None or (isinstance(scale, int | float) and 0 < scale < math.inf)):
            raise UsageError(f"scale must be a number above zero, not {scale!r}.")

    def _kinds(self, group: Group, parameter: torch.Tensor) -> dict[str, Kind]:
        if (shape := _matrices(group, parameter)) is None:
            return whole_moments()
        moment = Shaped((shape.number, shape.long, group["rank"]))
        return dict.fromkeys(MOMENTS, moment) | self._own_kinds(group, shape)

    def _update(self, group: Group, target: Target, scale: float) -> None:
        if (shape := _matrices(group, target.parameter)) is None:
            return update_whole(group, target, scale)
        beta1, beta2 = group["betas"]
        size = float(group["lr"]) * (1 - beta2**target.step) ** 0.5 / (1 - beta1**target.step)
        return self._update_low(group, target, shape, scale, size)

    def _own_kinds(self, group: Group, shape: Matrices) -> dict[str, Kind]:
        raise NotImplementedError

    def _update_low(
        self, group: Group, target: Target, shape: Matrices, scale: float, size: float
    ) -> None:
        raise NotImplementedError

    def _shapes(self) -> list[tuple[Matrices, int]]:
        """Returns the shape and the rank of each projected parameter."""
        found = [(_matrices(g, each), g["rank"]) for g in self.param_groups for each in g["params"]]
        return [(shape, rank) for shape, rank in found if shape]

    def _low_bytes(self) -> int:
        elements = max((shape.long * rank for shape, rank in self._shapes()), default=0)
        return 4 * _LOW_COPIES * elements


class GaLore(LowRankOptimizer):
    """Updates each matrix within the span of its gradient's top singular vectors.

    Args:
        update_proj_gap: Steps between two decompositions of the gradient.
        scale: Multiplies the updates of the projected matrices. By default each gets the norm
            that AdamW's would have, so that `lr` means the same.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        rank: int = 32,
        update_proj_gap: int = 200,
        scale: float | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        own = {"rank": rank, "update_proj_gap": update_proj_gap, "scale": scale}
        super().__init__(params, defaults | own, max_grad_norm)

    def _own_kinds(self, group: Group, shape: Matrices) -> dict[str, Kind]:
        return {"basis": Shaped((shape.number, shape.short, group["rank"]))}

    def _working_needs(self) -> UpdateNeeds:
        side = max((shape.short for shape, _ in self._shapes()), default=0)
        square = 4 * _SQUARE_COPIES * side**2
        return UpdateNeeds(in_pass=self._low_bytes(), in_step=square + self._low_bytes())

    def _update_low(
        self, group: Group, target: Target, shape: Matrices, scale: float, size: float
    ) -> None:
        means, squares, bases = (target.state[name] for name in (*MOMENTS, "basis"))
        for matrix in range(shape.number):
            basis = _values(bases[matrix], target.parameter.device)
            # An expert may have had no gradient yet.
            if (target.step - 1) % group["update_proj_gap"] == 0 or not basis.any():
                basis = _top_vectors(target, shape, matrix, basis)
                bases[matrix].copy_(basis)
            _advance(group, target, matrix, _project(target, shape, matrix, basis)[0].mul_(scale))
        size *= group["scale"] or (shape.short / group["rank"]) ** 0.5
        decay, eps = _decay(group), group["eps"]

        def add_projected(first: int, weights: torch.Tensor) -> None:
            read = partial(_values, device=weights.device)
            for matrix, rows, piece in shape.pieces(first, weights):
                long, short = (rows, slice(None)) if shape.is_tall else (slice(None), rows)
                direction = _direction(read(means[matrix, long]), read(squares[matrix, long]), eps)
                basis = read(bases[matrix, short])
                left, right = (direction, basis) if shape.is_tall else (basis, direction)
                piece.addmm_(left, right.t(), beta=decay, alpha=-size)

        target.apply(add_projected, small=[means, squares, bases])


class APOLLO(LowRankOptimizer):
    """Scales each line of the gradient as Adam would scale its random projection.

    Args:
        update_proj_gap: Steps between two draws of the projection.
        scale: Its square root multiplies the updates of the projected matrices. By default each
            gets the norm that AdamW's would have, so that `lr` means the same.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        rank: int = 32,
        update_proj_gap: int = 200,
        scale: float | None = None,
        seed: int = 0,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        own = {"rank": rank, "update_proj_gap": update_proj_gap, "scale": scale, "seed": seed}
        super().__init__(params, defaults | own, max_grad_norm)

    def _own_kinds(self, group: Group, shape: Matrices) -> dict[str, Kind]:
        return {"update_norm": Shaped((shape.number,))}

    def _working_needs(self) -> UpdateNeeds:
        factors = sum(4 * shape.number * shape.long for shape, _ in self._shapes())
        return UpdateNeeds(in_pass=factors, in_step=factors + self._low_bytes())

    def _update_low(
        self, group: Group, target: Target, shape: Matrices, scale: float, size: float
    ) -> None:
        norms, factors = target.state["update_norm"], []
        size *= (group["scale"] or shape.short / group["rank"]) ** 0.5
        decay = _decay(group)
        basis = self.projection(target.parameter, target.step, shape.short).to(norms)
        for matrix in range(shape.number):
            low, squares = _project(target, shape, matrix, basis, with_squares=True)
            direction = _advance(group, target, matrix, low.mul_(scale))
            factor = scale * direction.norm(dim=1) / (low.norm(dim=1) + _TINY)
            norm, last = (factor * squares.sqrt()).norm(), norms[matrix]
            excess = torch.where(last > 0, norm / (last + _TINY) / _MOST_GROWTH, 1).clamp(min=1)
            # An expert without a gradient keeps its record, or it could never grow again.
            last.copy_(torch.where(norm > 0, norm / excess, last))
            factors.append(factor * size / excess)

        def add_scaled(first: int, weights: torch.Tensor, gradient: torch.Tensor) -> None:
            for matrix, rows, piece, given in shape.pieces(first, weights, gradient.contiguous()):
                factor = factors[matrix][rows, None] if shape.is_tall else factors[matrix]
                piece.mul_(decay).addcmul_(given, factor.to(piece.device), value=-1)

        target.apply(add_scaled, [target.gradient])

    def projection(self, parameter: torch.Tensor, step: int, length: int) -> torch.Tensor:
        """Returns a step's random matrix of `length` rows, which is drawn again and not kept."""
        group, number = self._group_of(parameter), self._places[parameter][1]
        period = (step - 1) // group["update_proj_gap"]
        # RandomState's stream is the same in every version of numpy.
        draws = numpy.random.RandomState([group["seed"] % 2**32, number, period])
        return torch.from_numpy(draws.randn(length, group["rank"]) / group["rank"] ** 0.5)


def unprojected(model: nn.Module) -> set[torch.Tensor]:
    """Returns the embeddings and the head, whose gradients have a row for each token seen."""
    head = output_head(getattr(model, "get_base_model", lambda: model)())
    modules = [each for each in model.modules() if isinstance(each, nn.Embedding) or each is head]
    return {each for module in modules for each in module.parameters()}


def _matrices(group: Group, parameter: torch.Tensor) -> Matrices | None:
    if isinstance(parameter, OffloadedTensor):
        shape = (parameter.view_of.in_storage_order() if parameter.is_whole else parameter).shape
        if 4 * shape[-1] > pager.PAGE_BYTES:  # its pages are not of whole rows
            return None
    elif parameter.is_contiguous():
        shape = parameter.shape
    else:
        return None
    if group["rank"] is None or len(shape) not in (2, 3) or min(shape[-2:]) < 2 * group["rank"]:
        return None
    return Matrices(math.prod(shape[:-2]), *shape[-2:])


def _project(
    target: Target, shape: Matrices, matrix: int, basis: torch.Tensor, with_squares: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the projection and the sum of squares of each line of the longer side."""
    low, squares = basis.new_zeros(shape.long, basis.shape[1]), basis.new_zeros(shape.long)
    for rows, piece in target.gradient_rows(matrix * shape.rows, shape.rows):
        if shape.is_tall:
            torch.mm(piece, basis, out=low[rows])
        else:
            low.addmm_(piece.t(), basis[rows])
        if with_squares:
            lines = squares[rows] if shape.is_tall else squares
            lines += torch.linalg.vector_norm(piece, dim=int(shape.is_tall)).square_()
    return low, squares


def _advance(group: Group, target: Target, matrix: int, low: torch.Tensor) -> torch.Tensor:
    """Updates the moments, and returns Adam's direction."""
    stored, (beta1, beta2) = [target.state[name][matrix] for name in MOMENTS], group["betas"]
    first, second = (_values(each, low.device) for each in stored)
    first.lerp_(low, 1 - beta1)
    second.mul_(beta2).addcmul_(low, low, value=1 - beta2)
    for place, values in zip(stored, (first, second), strict=True):
        place.copy_(values)
    return _direction(first, second, group["eps"])


def _top_vectors(target: Target, shape: Matrices, matrix: int, old: torch.Tensor) -> torch.Tensor:
    """Returns the top singular vectors, from a Gram matrix so that no gradient is held whole."""
    first, gram = matrix * shape.rows, old.new_zeros(shape.short, shape.short)
    if shape.is_tall:
        for _, piece in target.gradient_rows(first, shape.rows):
            gram.addmm_(piece.t(), piece)
    else:
        band = max(1, shape.rows**2 // shape.columns)
        for start in range(0, shape.rows, band):
            held = old.new_empty(min(band, shape.rows - start), shape.columns)
            for rows, piece in target.gradient_rows(first + start, len(held)):
                held[rows] = piece
            for rows, piece in target.gradient_rows(first + start, shape.rows - start):
                gram[start:, start : start + band][rows] = piece @ held.t()  # the lower half
    if not (largest := gram.diagonal().max()) > 0:
        return old
    vectors = torch.linalg.eigh(gram.div_(largest))[1][:, -old.shape[1] :].flip(1)
    # A sign is arbitrary, and the first moment carries over.
    return vectors * torch.where((vectors * old).sum(0) < 0, -1, 1)


def _direction(first: torch.Tensor, second: torch.Tensor, eps: float) -> torch.Tensor:
    return first / second.sqrt().add_(eps)


def _decay(group: Group) -> float:
    return 1 - float(group["lr"]) * group["weight_decay"]


def _values(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.read(device) if isinstance(tensor, OffloadedTensor) else tensor
