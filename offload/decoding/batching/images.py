"""Gives a batch's passes the features and positions of their requests' images."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from offload.decoding.batching.request import Request
from offload.engine.images.encoder import ImageEncoder
from offload.engine.images.placed import PreparedImage, outside_images
from offload.engine.runtime import Runtime
from offload.integrations import vision
from offload.integrations.vision import ENCODED, Features
from offload.layers.adapters import AdaptedSequence, adapters_of


class Reading(NamedTuple):
    """The next tokens of a request."""

    request: Request
    length: int

    @property
    def bounds(self) -> tuple[int, int]:
        return self.request.read, self.request.read + self.length

    @property
    def has_images(self) -> bool:
        return bool(self.request.images and self.request.images.overlaps(*self.bounds))

    @property
    def features(self) -> list[Features]:
        """The rows for its placeholders, once the images have been encoded."""
        prompt, held = self.request.images, self.request.features
        wanted = prompt.rows_in(*self.bounds) if prompt and held else ()
        return [each[rows] for each, (_, rows) in zip(held, wanted, strict=True)]


class ImageFeed:
    """Encodes an image when a pass first needs a row of it. So one that lies within a restored
    prefix is never decoded, and the passes after an image are those of any text."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        footprint = runtime.parts.activation_budget.footprint
        self.encoder = ImageEncoder(model, runtime.runner, runtime.parts.governor, footprint)
        self._placeholder = vision.placeholder_of(model.config)
        self._adapters, self._types_name = adapters_of(model), None
        if vision.sees_whole_images(type(model)):
            self._types_name = vision.token_types_name(type(model))

    def tokens_to_read(self, request: Request, tokens: int) -> int:
        """Returns how many tokens a pass may read in place of so many."""
        prompt, (start, end) = request.images, Reading(request, tokens).bounds
        if not prompt or start >= prompt.end:
            return tokens
        end = min(end, len(prompt.ids))  # An answer that is read again may spell a placeholder.
        if self._types_name:
            end = outside_images(prompt.ids == prompt.placeholder, start, end)
        return end - start

    def may_be_packed(self, reading: Reading) -> bool:
        """A packed batch is causal, and gives the features to every placeholder in it."""
        if reading.has_images:
            return not self._types_name
        return self._placeholder not in reading.request.ids[slice(*reading.bounds)]

    def encode(self, readings: Sequence[Reading]) -> None:
        """Precedes a pass. Each request then holds the features of the images that it reads."""
        for reading in readings:
            if prompt := (request := reading.request).images:
                self.encoder.locate(prompt)
                wanted = prompt.rows_in(*reading.bounds)
                request.features = [self._features_of(image, request) for image, _ in wanted]
        self.encoder.settle()

    def arguments(self, readings: Sequence[Reading], shape: tuple[int, int]) -> dict[str, Any]:
        """Returns the positions for ids of this shape, and whatever their images need."""
        rows = [each for reading in readings for each in reading.features]
        given: dict[str, Any] = {"position_ids": _positions(readings, shape)}
        if rows:
            given[ENCODED] = Features.joined(rows).argument()
        if rows and self._types_name:
            request, (_, end) = readings[0].request, readings[0].bounds
            types = [int(each == self._placeholder) for each in request.ids[:end]]
            given[self._types_name] = torch.tensor([types])
        return given

    def _features_of(self, image: PreparedImage, request: Request) -> Features:
        """An adapter may have factors for the tower and the projector too."""
        own = [AdaptedSequence(request.adapter)]
        with self._adapters.selected(own) if self._adapters else nullcontext():
            return self.encoder.features_of(image, request.scope)


def _positions(readings: Sequence[Reading], shape: tuple[int, int]) -> torch.Tensor:
    """After its last image, a prompt's axes are one again, so the steps that follow stay fused."""
    runs = list[torch.Tensor | range]()
    for reading in readings:
        prompt, (start, end) = reading.request.images, reading.bounds
        shift = prompt.shift if prompt else 0
        if prompt and prompt.positions is not None and start < prompt.end:
            runs.append(prompt.positions[:, start:end])
        else:
            runs.append(range(start + shift, end + shift))
    axes = max((len(each) for each in runs if torch.is_tensor(each)), default=0)
    if not axes:
        return torch.tensor([position for each in runs for position in each]).view(shape)
    return torch.cat([torch.as_tensor(e).expand(axes, -1) for e in runs], 1).view(axes, *shape)
