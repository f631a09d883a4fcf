"""A prompt's images, as the chat layer hands them to a batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class PreparedImage:
    """An image whose size in tokens is known. It stays compressed until it must be encoded."""

    digest: bytes  # of its file, and of every setting that changes its pixels
    tokens: int  # its placeholders
    layout: Tensors  # the processor's small outputs, such as its grid of patches
    load: Callable[[], Tensors]  # returns all of the processor's outputs
    loading_bytes: int  # the most memory that `load` takes
    file_bytes: int
    pixel_shape: tuple[int, ...]  # of the processor's `pixel_values`

    @property
    def key(self) -> int:
        """What the prefix cache compares in place of a placeholder's id. No token is negative."""
        return -1 - (int.from_bytes(self.digest[:8], "little") >> 1)


class PromptImages:
    """The images of one prompt, and the places of their placeholders in it."""

    def __init__(self, images: Sequence[PreparedImage], ids: list[int], placeholder: int) -> None:
        self.images, self.placeholder = images, placeholder
        self.ids = np.array(ids)
        self._places = np.flatnonzero(self.ids == placeholder)
        self._first_rows = np.cumsum([0, *(each.tokens for each in images)])
        assert len(self._places) == self._first_rows[-1]
        # The rest is set before the first pass, for a model whose positions have several axes.
        self.positions: torch.Tensor | None = None  # [axes, tokens]
        self.shift = 0  # what a token after the images adds to its index to get its position

    @property
    def keys(self) -> list[int]:
        """The prompt's ids, with each image's key in place of its placeholders."""
        keys = self.ids.copy()
        keys[self._places] = np.repeat([e.key for e in self.images], np.diff(self._first_rows))
        return list(keys.tolist())

    @property
    def end(self) -> int:
        """The index after the last placeholder."""
        return int(self._places[-1]) + 1

    @property
    def nbytes(self) -> int:
        return sum(each.file_bytes for each in self.images) + 8 * self.ids.nbytes

    def rows_in(self, start: int, end: int) -> Iterator[tuple[PreparedImage, slice]]:
        """Yields each image that has placeholders among these tokens, and their rows in it."""
        if start >= self.end:
            return
        first, last = np.searchsorted(self._places, (start, end)).tolist()
        for image, offset in zip(self.images, self._first_rows.tolist(), strict=False):
            rows = slice(max(first - offset, 0), min(last - offset, image.tokens))
            if rows.start < rows.stop:
                yield image, rows

    def overlaps(self, start: int, end: int) -> bool:
        return next(self.rows_in(start, end), None) is not None


def outside_images(is_image: Sequence[bool] | np.ndarray, start: int, end: int) -> int:
    """Moves the end of a chunk that would cut an image back to where that begins. If the chunk
    would then be empty, it takes the whole image."""
    if end >= len(is_image) or not (is_image[end - 1] and is_image[end]):
        return end
    first, last = end - 1, end
    while first > start and is_image[first - 1]:
        first -= 1
    while last < len(is_image) and is_image[last]:
        last += 1
    return first if first > start else last
