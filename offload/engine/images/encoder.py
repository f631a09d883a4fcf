"""Runs a model's vision tower within the budget, and keeps its latest results."""

import inspect
import math
import weakref
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any, Protocol, cast

import torch

from offload.activations.budget import FETCH_COPIES
from offload.activations.footprint import Footprint
from offload.base.errors import UsageError
from offload.base.sizes import MB
from offload.engine.images.placed import PreparedImage, PromptImages, Tensors
from offload.integrations import vision
from offload.integrations.patching import Forward
from offload.integrations.vision import Features
from offload.machine.system import trim_heap
from offload.memory.budget import RefusalError
from offload.memory.governor import Governor

_MOST_KEPT_BYTES = 256 * MB
_KEPT_SHARE = 16  # Features that no request is reading take at most this part of the free room.
_TILES_AT_ONCE = 4
_OF_TILES = {"pixel_values", "pixel_attention_mask"}
_TOWER_SIZES, _COLOURS = ("patch_size", "hidden_size", "intermediate_size"), 3
_PURPOSE = "This image"
_SMALLER = ", or lower --image-pixels"


class TowerRunner(Protocol):
    """Makes room for a tower's work, and runs it."""

    def hold_only_caches(self) -> None: ...

    def run_tower(self, model: Any, tower: Forward, given: dict[str, Any]) -> Any: ...


class ImageEncoder:
    """Turns images into features. One that is in use, or was lately, is not encoded again."""

    def __init__(
        self, model: Any, runner: TowerRunner, governor: Governor, footprint: Footprint
    ) -> None:
        self._model, self._runner, self._governor = model, runner, governor
        self._footprint = footprint
        self._alive = weakref.WeakValueDictionary[Hashable, Features]()
        self._recent: dict[Hashable, Features] = {}  # the least recently used first

    def features_of(self, image: PreparedImage, scope: Hashable) -> Features:
        """The result is within the budget for as long as the caller holds it. Scopes share no
        features, since an adapter may change the tower, and a quick answer would tell a caller that
        another has sent the image."""
        if (features := self._alive.get(key := (scope, image.digest))) is None:
            features = self._encode(image)
            self._claim(features.nbytes)
            self._alive[key] = features
        self._recent.pop(key, None)
        self._recent[key] = features
        limit = min(_MOST_KEPT_BYTES, self._governor.room_for(self) // _KEPT_SHARE)
        while sum(each.nbytes for each in self._recent.values()) > max(0, limit):
            del self._recent[next(iter(self._recent))]
        return features

    def settle(self) -> None:
        """Gives back the memory of the features that have been let go."""
        if (claimed := self._governor.claim_of(self)) and self._held_bytes < claimed:
            self._claim(0)

    def forget(self) -> bool:
        """Drops the features that no request is reading. Returns whether that freed any memory."""
        before = self._governor.claim_of(self)
        self._recent.clear()
        self.settle()
        return self._governor.claim_of(self) < before

    def locate(self, prompt: PromptImages) -> None:
        """Has the model work out the prompt's positions, if they have several axes."""
        locate = getattr(self._model.base_model, "get_rope_index", None)
        if locate is None or prompt.positions is not None:
            return
        ids = torch.from_numpy(prompt.ids)[None]
        given = dict.fromkeys(vision.TOKEN_TYPES, (ids == prompt.placeholder).int())
        for name in prompt.images[0].layout:
            given[name] = torch.cat([each.layout[name] for each in prompt.images])
        names = inspect.signature(locate).parameters
        positions, shift = locate(ids, **{name: e for name, e in given.items() if name in names})
        prompt.positions, prompt.shift = positions[:, 0], int(shift)

    @property
    def _held_bytes(self) -> int:
        return sum(each.nbytes for each in self._alive.values())

    def _claim(self, more: int) -> None:
        self._governor.claim(self, self._held_bytes + more, _PURPOSE, _SMALLER)

    def _encode(self, image: PreparedImage) -> Features:
        try:
            self._runner.hold_only_caches()
            self._claim(image.loading_bytes)
            inputs = image.load()
            trim_heap()
            self._claim(sum(each.nbytes for each in inputs.values()))
            features = Features.joined([*map(self._run_tower, _groups_of(inputs))])
        except RefusalError as error:
            if error.tier != (budget := self._governor.budget).tier:
                raise
            self._runner.hold_only_caches()
            whole = self._governor.needed_with(self, self._held_bytes + self._peak_bytes(image))
            raise budget.refusal(max(error.needed, whole), _PURPOSE, _SMALLER) from None
        finally:
            inputs = {}
            self._runner.hold_only_caches()
            self.settle()
        if len(features) != image.tokens:
            raise UsageError(
                f"The processor gives this image {image.tokens} tokens, and the model gives it "
                f"{len(features)}. They do not belong together."
            )
        return features

    def _peak_bytes(self, image: PreparedImage) -> int:
        """Estimates the most RAM that encoding claims. A tower's pass is sized one operation at a
        time, so the claim that fails says too little of the budget that would work."""
        config, shape = getattr(self._model.config, "vision_config", None), image.pixel_shape
        sizes = [getattr(config, each, None) for each in _TOWER_SIZES]
        if self._footprint.is_on_gpu or not shape or not all(type(e) is int for e in sizes):
            return image.loading_bytes
        side, hidden, inner = cast(list[int], sizes)
        patch = _COLOURS * side**2 * getattr(config, "temporal_patch_size", 1)
        tiles = 1 if len(shape) == 2 else math.prod(shape[:-3]) if len(shape) > 3 else shape[0]
        length, itemsize = math.prod(shape) // patch // tiles, self._model.dtype.itemsize
        tiles = min(tiles, _TILES_AT_ONCE) if len(shape) == 5 else tiles
        needed = self._footprint.matmul(tiles * length, hidden, max(inner, 3 * hidden), itemsize)
        if len(shape) > 2:  # Patches in plain rows get no claim for attention.
            needed += self._footprint.attention(tiles, length, length, itemsize)
        needed += FETCH_COPIES * hidden * max(patch, length) * itemsize
        return max(image.loading_bytes, needed + torch.float32.itemsize * math.prod(shape))

    def _run_tower(self, inputs: Tensors) -> Features:
        model = self._model
        owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
        given = {
            name: each.to(model.device, model.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }
        tower = partial(owner.get_image_features, return_dict=True)
        output = self._runner.run_tower(model, tower, given)
        if name := vision.unknown_output(output):
            raise UsageError(
                f"The vision tower of {type(model).__name__} gives {name}, which offload does not "
                "know how to pass on."
            )
        return Features.of(output).cpu()


def _groups_of(inputs: Tensors) -> Iterator[Tensors]:
    """Tiles that come with nothing to tie them together are images of their own to the tower. It
    takes a few at a time, since its activations are far larger than its weights."""
    pixels = inputs.get("pixel_values")
    if pixels is None or pixels.ndim != 5 or not inputs.keys() <= _OF_TILES:
        yield inputs
        return
    for start in range(0, pixels.shape[1], _TILES_AT_ONCE):
        yield {name: each[:, start : start + _TILES_AT_ONCE] for name, each in inputs.items()}
