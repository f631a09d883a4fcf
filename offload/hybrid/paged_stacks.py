"""Matmuls with a paged stack of matrices, each of which has its own rows of the activations. Each
page that is needed is leased once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from offload.hybrid.paged_matmul import add_matmul, is_in_backward
from offload.memory.paging.page import Access
from offload.memory.paging.paged_array import PagedArray


class Piece(NamedTuple):
    """What a page has of one matrix."""

    tokens: slice  # the matrix's rows of the activations
    in_page: slice
    among: slice  # the same rows, among the matrix's


def pieces_of(array: PagedArray, counts: Sequence[int]) -> Iterator[tuple[int, list[Piece]]]:
    """Yields each page's index and pieces, for the matrices whose count of tokens is not 0."""
    rows, starts = array.rows // len(counts), [0, *itertools.accumulate(counts)]
    for index in array.indices:
        page, pieces = array.rows_of(index), []
        for matrix in range(page.start // rows, -(-page.stop // rows)):
            start, stop = max(page.start, matrix * rows), min(page.stop, (matrix + 1) * rows)
            in_page, among = (slice(start - at, stop - at) for at in (page.start, matrix * rows))
            if counts[matrix]:
                pieces.append(Piece(slice(*starts[matrix : matrix + 2]), in_page, among))
        if pieces:
            yield index, pieces


def multiply(
    x: torch.Tensor, array: PagedArray, counts: Sequence[int], transposed: bool
) -> torch.Tensor:
    """Returns x @ matrix if they are `transposed`, and else x @ matrix.T. The first `counts[0]`
    rows of x are for the first matrix, and so on."""
    rows = array.rows // len(counts)
    # Partial sums are not rounded to 16 bits.
    is_wide = transposed and array.step % rows != 0 and x.itemsize < 4
    shape = len(x), array.row_length if transposed else rows
    out = x.new_empty(shape, dtype=torch.float32 if is_wide else x.dtype)
    with array.pager.working():
        array.apply_factor()
        array.announce(array.indices, (is_in_backward(), transposed))
        for index, pieces in pieces_of(array, counts):
            with array.lease(index, Access.READ, x.device) as page, array.span("product", page):
                for tokens, in_page, among in pieces:
                    weight = page[in_page].to(x.dtype)
                    if transposed:
                        add_matmul(out[tokens], x[tokens, among], weight, among.start == 0)
                    else:
                        add_matmul(out[tokens, among], x[tokens], weight.t(), is_first=True)
    return out.to(x.dtype)


def add_outer(
    gradient: PagedArray, counts: Sequence[int], left: torch.Tensor, right: torch.Tensor
) -> None:
    """Adds left.T @ right, over each matrix's own tokens, to that matrix of the gradient."""
    for index, pieces in pieces_of(gradient, counts):
        covered = sum(each.in_page.stop - each.in_page.start for each in pieces)
        is_first = covered == len(gradient.rows_of(index)) and gradient.is_blank(index)
        access = Access.OVERWRITE if is_first else Access.UPDATE
        with gradient.lease(index, access, left.device) as page, gradient.span("gradient", page):
            for tokens, in_page, among in pieces:
                add_matmul(page[in_page], left[tokens, among].t(), right[tokens], is_first)
            gradient.note_squares(index, page)
