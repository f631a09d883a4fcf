"""Writes a chat's images into its prompt, as the model's template and its processor do."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from transformers.utils import is_vision_available

from offload.base.errors import OffloadError, UsageError
from offload.chat import probes
from offload.chat.dialect import Dialect
from offload.chat.image_marks import IMAGE_MARK
from offload.chat.images.files import NEEDS_PILLOW, ImageFile, data_of
from offload.chat.messages import Message
from offload.chat.tokenizing import Borrow, TooLongError
from offload.engine.images.placed import PreparedImage, PromptImages, Tensors
from offload.loading.processor import ImageProcessor, Measured

MOST_IMAGES = 100
_KEPT_MEASURES = 512
_URL_COPIES = 4  # of a data URL's text, while it is decoded


class ChatImage(NamedTuple):
    """An image, and the text that takes the place of the template's one token for it."""

    prepared: PreparedImage
    text: str


class ImagePrompter:
    """Clients send every image again with each turn. One that has been seen is only hashed."""

    def __init__(self, open_processor: Callable[[], ImageProcessor] | None = None) -> None:
        self._open_processor = open_processor
        self._measures: dict[bytes, Measured] = {}  # the least recently used first
        self._lock = threading.Lock()

    @property
    def processor(self) -> ImageProcessor:
        """Raises UsageError, with the reason, for a model that takes no images."""
        if isinstance(self._opened, str):
            raise UsageError(self._opened)
        return self._opened

    @cached_property
    def _opened(self) -> ImageProcessor | str:
        """The processor, or why there is none. No later request tries to open it again."""
        if self._open_processor is None:
            return "This model takes no images."
        try:
            return self._open_processor()
        except UsageError as error:
            return str(error)
        except OffloadError as error:
            return str(error) if is_vision_available() else NEEDS_PILLOW

    def open_early(self) -> bool:
        """Returns whether the model takes images. Call it before the plan and before other threads
        start, since a processor takes memory and may change the tokenizer."""
        return not isinstance(self._opened, str)

    def prepare(self, urls: Sequence[str], context: int | None, borrow: Borrow) -> list[ChatImage]:
        """Checks every image's header before it decodes any."""
        if len(urls) > MOST_IMAGES:
            raise UsageError(f"The chat has {len(urls)} images, and the limit is {MOST_IMAGES}.")
        processor, files, images, tokens = self.processor, [], [], 0
        with borrow(sum(map(len, urls)) + _URL_COPIES * max(map(len, urls)), "Reading the images"):
            for number, url in enumerate(urls, 1):
                name = f"Image {number}" if len(urls) > 1 else "The image"
                files.append(ImageFile(data_of(url, name), name))
            for file in files:
                images.append(self._prepare(file, processor, borrow))
                tokens += images[-1].prepared.tokens
                if context and tokens >= context:
                    raise TooLongError.of(f"over {tokens}", context)
        return images

    def with_inline_images(self, messages: list[Message], dialect: Dialect) -> list[Message]:
        """Takes escaped messages. Templates foresee images only in a user's turn, so in any other,
        such as a tool's result, a mark becomes what the template writes for one."""
        marked = {"role": "user", "content": probes.USER + IMAGE_MARK + probes.USER}
        written = "".join(dialect.probe(marked).split(probes.USER)[1:2])
        if written.count(self.processor.token) != 1 or "'type'" in written:
            raise UsageError(
                f"This model's chat template does not write {self.processor.token} for an image. "
                "Give one that does with --chat-template."
            )
        return [
            each | {"content": each["content"].replace(IMAGE_MARK, written)}
            if each["role"] != "user"
            else each
            for each in messages
        ]

    def expand(self, text: str, images: Sequence[ChatImage]) -> str:
        """Returns a rendered chat with each image's placeholders."""
        first, *others = text.split(self.processor.token)
        self._require_as_many(len(others), len(images), self.processor.token)
        return first + "".join(e.text + after for e, after in zip(images, others, strict=True))

    def place(self, ids: list[int], images: Sequence[ChatImage]) -> PromptImages:
        prepared, placeholder = [each.prepared for each in images], self.processor.placeholder
        wanted = sum(each.tokens for each in prepared)
        self._require_as_many(ids.count(placeholder), wanted, f"token {placeholder}")
        return PromptImages(prepared, ids, placeholder)

    @staticmethod
    def _require_as_many(found: int, wanted: int, what: str) -> None:
        if found != wanted:
            raise UsageError(
                f"The prompt has {what} {found} times, and its images need it {wanted} times. A "
                "message may spell it, or the chat template may leave an image out."
            )

    def _prepare(self, file: ImageFile, processor: ImageProcessor, borrow: Borrow) -> ChatImage:
        digest = hashlib.sha256(processor.digest + hashlib.sha256(file.data).digest()).digest()
        most = processor.most_pixels
        nbytes = max(file.decoding_bytes(most), processor.working_bytes(*file.size_within(most)))
        with self._lock:
            measured = self._measures.pop(digest, None)
        if measured is None:
            with borrow(nbytes, f"Decoding an image of {file.width} by {file.height} pixels"):
                measured = processor.measure(file.decode(most))
        with self._lock:
            self._measures[digest] = measured
            if len(self._measures) > _KEPT_MEASURES:
                del self._measures[next(iter(self._measures))]
        load = partial(_load, file, processor)
        sizes = nbytes, len(file.data), measured.pixel_shape
        prepared = PreparedImage(digest, measured.tokens, measured.layout, load, *sizes)
        return ChatImage(prepared, measured.text)


def _load(file: ImageFile, processor: ImageProcessor) -> Tensors:
    return processor.tower_inputs(file.decode(processor.most_pixels))
