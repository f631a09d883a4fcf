"""A model's processor, which makes an image into placeholders and the inputs of a vision tower."""

import hashlib
import json
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from offload.base.errors import UsageError, one_line
from offload.integrations import vision
from offload.integrations.processors import for_images_only
from offload.integrations.quiet import quiet_transformers
from offload.loading.failures import MALFORMED, failing_as
from offload.storage.folder import Folder

DEFAULT_PIXELS = 2048 * 2048

_FILES = ("processor_config.json", "preprocessor_config.json")
_OFFSETS = "text_replacement_offsets"
_OF_TEXT = {"input_ids", "attention_mask", _OFFSETS, *vision.TOKEN_TYPES}
_MOST_LAYOUT_NUMBERS = 64
_WORKING_BYTES = 96  # for each pixel, in all of a processor's copies. Qwen's takes 82.
_LONGEST_SIDE = 16384  # A larger "edge" in a processor's size is a number of pixels.
_LEAST_PIXELS = 1024 * 1024  # Processors scale small images up.


class Measured(NamedTuple):
    """What a prompt needs to know of an image."""

    text: str  # its placeholders, and whatever goes around and between them
    tokens: int  # how many placeholders those are
    layout: dict[str, torch.Tensor]  # the processor's small outputs, such as its grid of patches
    pixel_shape: tuple[int, ...]  # of its `pixel_values`


class ImageProcessor:
    """Calls transformers' processor on one image at a time, and checks what it gives."""

    def __init__(self, processor: Any, model_class: Any, config: Any, pixels: int | None) -> None:
        self._processor, self._model_class = processor, model_class
        self._name = type(processor).__name__
        self.most_pixels = pixels or DEFAULT_PIXELS
        self.placeholder: int = config.image_token_id
        # What the chat template writes for an image.
        self.token = str(getattr(processor, "image_token", None) or "")
        if not self.token:
            raise self._refusal("has no token for images")
        own = processor.image_processor
        settings = [type(own).__name__, own.to_dict(), self.most_pixels, transformers.__version__]
        self.digest = hashlib.sha256(json.dumps(settings, default=str).encode()).digest()

    def working_bytes(self, width: int, height: int) -> int:
        """Returns the most memory that processing an image of this size takes."""
        sides = dict(getattr(self._processor.image_processor, "size", None) or {}).values()
        own = max((each**2 for each in sides if each and each <= _LONGEST_SIDE), default=0)
        return _WORKING_BYTES * max(width * height, own, _LEAST_PIXELS)

    def measure(self, image: Any) -> Measured:
        output = self._call(image)
        if len(replaced := (output.get(_OFFSETS) or [()])[0]) != 1:
            raise self._refusal("does not say what it writes for an image")
        is_image = output["input_ids"] == self.placeholder
        self._check_token_types(output, is_image)
        inputs = self._for_tower(output)
        layout = {k: each for k, each in inputs.items() if each.numel() <= _MOST_LAYOUT_NUMBERS}
        if not (tokens := int(is_image.sum())):
            raise self._refusal(f"does not write the model's placeholder, {self.placeholder}")
        shape = tuple(getattr(inputs.get("pixel_values"), "shape", ()))
        return Measured(replaced[0]["replacement"], tokens, layout, shape)

    def tower_inputs(self, image: Any) -> dict[str, torch.Tensor]:
        return self._for_tower(self._call(image))

    def _call(self, image: Any) -> dict[str, Any]:
        options = {"add_special_tokens": False, "padding": False, f"return_{_OFFSETS}": True}
        try:
            output = dict(self._processor(images=[image], text=[self.token], **options))
        except Exception as error:  # Each processor fails in its own way.
            size = f"{image.width} by {image.height} pixels"
            raise self._refusal(f"cannot take an image of {size}: {one_line(error)}") from error
        return {k: each if k == _OFFSETS else _tensor_of(each) for k, each in output.items()}

    def _for_tower(self, output: dict[str, Any]) -> dict[str, torch.Tensor]:
        names = output.keys() - _OF_TEXT
        if unknown := names - vision.tower_arguments(self._model_class):
            raise self._refusal(f"gives {min(unknown)}, which offload does not know how to pass on")
        return {name: output[name] for name in sorted(names)}

    def _check_token_types(self, output: dict[str, Any], is_image: torch.Tensor) -> None:
        """The types are made from the placeholders, for the two uses of them that are known."""
        kind = self._model_class
        if (types := output.get(name := vision.token_types_name(kind) or "")) is None:
            return
        is_known = vision.sees_whole_images(kind) or vision.has_rotary_axes(kind)
        if not (is_known and torch.equal(types.long(), is_image.long())):
            raise self._refusal(f"gives {name}, whose use by {kind.__name__} offload does not know")

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(f"This model's {self._name} {problem}.")


def _tensor_of(value: Any) -> torch.Tensor:
    is_nested = isinstance(value, list | tuple) and value and not isinstance(value[0], int | float)
    return torch.stack([*map(_tensor_of, value)]) if is_nested else torch.as_tensor(value)


def require_vision(name: str, model_class: Any, config: Any) -> None:
    """Raises UsageError unless the model takes images in the way that a batch gives them."""
    if "image" not in (getattr(model_class, "input_modalities", None) or ()):
        raise UsageError(f"{name} takes no images.")
    if (
        config.is_encoder_decoder
        or vision.placeholder_of(config) is None
        or not vision.takes_encoded_images(model_class)
    ):
        raise UsageError(
            f"In transformers {transformers.__version__}, {model_class.__name__} does not take "
            f"its images as {vision.ENCODED} for placeholders, so a chat cannot have any. Use "
            "offload.load in Python."
        )


def read_processor(folder: Folder, config: Any, tokenizer: Any) -> Any:
    """Returns the processor that the folder's files describe, around this tokenizer."""
    if not (paths := [path for name in _FILES if (path := folder.fetch(name))]):
        raise UsageError(f"{folder.name} has no {_FILES[1]}, which images need.")
    with failing_as(f"Cannot read the processor of {folder.name}", *MALFORMED):
        names = [json.loads(path.read_bytes()).get("processor_class") for path in paths]
    with failing_as(f"Cannot load the processor of {folder.name}"), quiet_transformers():
        named = next(filter(None, (getattr(transformers, str(e), None) for e in names)), None)
        kind, absent = for_images_only(named or transformers.PROCESSOR_MAPPING[type(config)])
        return folder.load_with(partial(kind.from_pretrained, tokenizer=tokenizer, **absent))
