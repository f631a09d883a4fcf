"""Divides a call's encoded images among its chunks."""

from typing import Any

import torch

from offload.engine.images.placed import outside_images
from offload.integrations import vision
from offload.integrations.keywords import used_names
from offload.integrations.vision import ENCODED, Features


class ImageChunks:
    """Knows what of a vision-language model's arguments goes with which tokens."""

    def __init__(self, model: Any) -> None:
        kind = type(model)
        takes_images = vision.takes_encoded_images(kind)
        self._placeholder = vision.placeholder_of(model.config) if takes_images else None
        is_blockwise = takes_images and vision.sees_whole_images(kind)
        self._types_name = vision.token_types_name(kind) if is_blockwise else None

    def splittable_names(self, given: dict[str, Any], past: int) -> set[str]:
        """Returns those of the call's arguments for images that `part_of` can divide."""
        ids, encoded = given.get("input_ids"), given.get(ENCODED)
        if self._placeholder is None or ids is None or len(ids) != 1:
            return set()
        if not isinstance(encoded, dict) or used_names(encoded) != {"image"}:
            return set()
        if vision.unknown_output(encoded["image"]):
            return set()
        types = given.get(self._types_name or "")
        if self._types_name and getattr(types, "shape", ()) == (1, past + ids.shape[1]):
            return {ENCODED, self._types_name}
        return {ENCODED}

    def bounds(self, given: dict[str, Any], bounds: list[int]) -> list[int]:
        """Moves the chunks' bounds out of images whose tokens all see one another."""
        if (types := given.get(self._types_name or "")) is None:
            return bounds
        is_image, moved = (types[0, -bounds[-1] :] == 1).tolist(), [0]
        while moved[-1] < bounds[-1]:
            end = min(moved[-1] + bounds[1], bounds[-1])
            moved.append(outside_images(is_image, moved[-1], end))
        return moved

    def part_of(self, given: dict[str, Any], past: int, start: int, end: int) -> dict[str, Any]:
        """Returns the arguments for images that go with these of the call's tokens."""
        if given.get(ENCODED) is None:
            return {}
        is_image: torch.Tensor = given["input_ids"][0] == self._placeholder
        rows = slice(int(is_image[:start].sum()), int(is_image[:end].sum()))
        has_rows = rows.start < rows.stop
        part: dict[str, Any] = {ENCODED: None}
        if has_rows:
            part[ENCODED] = Features.of(given[ENCODED]["image"])[rows].argument()
        if self._types_name and (types := given.get(self._types_name)) is not None:
            part[self._types_name] = types[:, : past + end] if has_rows else None
        return part
