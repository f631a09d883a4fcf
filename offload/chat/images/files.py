"""Reads an image as people save them, and refuses one that is damaged or too large."""

import base64
import binascii
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from offload.base.errors import UsageError, explaining_os_errors
from offload.base.sizes import MB, format_size

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES = 32 * MB
MOST_PIXELS = 64_000_000
MOST_SIDE_RATIO = 200  # A processor pads or stretches a thin image to many times its pixels.
NEEDS_PILLOW = "Images need pillow: pip install 'offload[all]'"

# Pillow has others, of which some start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
_PIXEL_BYTES = 4  # in Pillow, at most
# Copies of the full image that are alive while it is decoded, made RGB and scaled down.
_COPIES = {"JPEG": 3, "PNG": 4, "GIF": 4, "BMP": 4}
_COPIES_OTHERWISE = 6
_COEFFICIENT_BYTES = 2  # A progressive JPEG's decoder holds one for each sample at full size.
_REDUCING_GAP = 3


def read_image(path: str | Path) -> str:
    """Returns the data URL of an image file, whose header has been checked."""
    explaining = explaining_os_errors(f"Cannot read {path}", kind=UsageError)
    with explaining, Path(path).expanduser().open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    kind = ImageFile(data, str(path)).format.lower()
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def data_of(url: str, name: str) -> bytes:
    """Returns the bytes in a data URL. The type that it states is not trusted, and so not read."""
    head, comma, _ = url[:256].lstrip().lower().partition(",")
    if not (head.startswith("data:") and head.endswith(";base64") and comma):
        raise UsageError(
            f"{name} is not a data URL. Nothing is fetched, so send the image itself, as "
            "data:image/png;base64,..."
        )
    if len(url) > 3 * MOST_BYTES // 2:
        raise _too_large(name)
    text = url.partition(",")[2]
    text = "".join((unquote(text) if "%" in text else text).split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise UsageError(f"{name} is not valid base64.") from None


class ImageFile:
    """An image whose header is within the limits. No pixel is read until `decode`."""

    def __init__(self, data: bytes, name: str) -> None:
        self.data, self.name = data, name
        if len(data) > MOST_BYTES:
            raise _too_large(name)
        with self._opened() as image:
            self.format, (self.width, self.height) = str(image.format), image.size
            self._is_progressive = bool(image.info.get("progressive"))
        size = f"{name} is {self.width} by {self.height} pixels"
        if self.width * self.height > MOST_PIXELS:
            raise UsageError(f"{size}, and the limit is {MOST_PIXELS:,} in all. Scale it down.")
        if max(self.width, self.height) > MOST_SIDE_RATIO * min(self.width, self.height):
            raise UsageError(f"{size}. One side may be at most {MOST_SIDE_RATIO} times the other.")

    def size_within(self, most_pixels: int) -> tuple[int, int]:
        scale = min(1, math.sqrt(most_pixels / (self.width * self.height)))
        return max(1, int(self.width * scale)), max(1, int(self.height * scale))

    def decoding_bytes(self, most_pixels: int) -> int:
        """Returns the most memory that `decode` takes."""
        pixels, kind = self.width * self.height, "JPEG" if self.format == "MPO" else self.format
        coefficients = 4 * _COEFFICIENT_BYTES * pixels if self._is_progressive else 0
        if kind == "JPEG":  # It is decoded at a half, a quarter or an eighth of its sides.
            pixels = min(pixels, max(4 * most_pixels, pixels // 64))
        copies = _COPIES.get(kind, _COPIES_OTHERWISE)
        return copies * _PIXEL_BYTES * pixels + coefficients + 2 * len(self.data)

    def decode(self, most_pixels: int) -> "Image":
        """Returns the first frame as a viewer shows it: upright, in RGB and on white."""
        from PIL import Image, ImageOps

        size = self.size_within(most_pixels)
        with self._opened() as stored:
            stored.draft(None, size)
            stored.load()
            exif, image = stored.getexif(), _in_rgb(stored)
            # A TIFF has been turned by now.
            size = size if (image.width >= image.height) == (size[0] >= size[1]) else size[::-1]
            image = image.resize(size, Image.Resampling.LANCZOS, reducing_gap=_REDUCING_GAP)
            upright = Image.Exif()
            if orientation := exif.get(key := Image.ExifTags.Base.Orientation):
                upright[key] = orientation
            image.info = {"exif": upright.tobytes()}
            ImageOps.exif_transpose(image, in_place=True)
            return image

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            from PIL import Image
        except ModuleNotFoundError:
            raise UsageError(NEEDS_PILLOW) from None
        Image.init()
        formats = [each for each in _FORMATS if each in Image.OPEN]
        try:
            with warnings.catch_warnings():  # They are about metadata, or about our own limit.
                warnings.filterwarnings("ignore", module=r"PIL\.")
                with Image.open(io.BytesIO(self.data), formats=formats) as image:
                    yield image
        except Image.DecompressionBombError:
            raise UsageError(
                f"{self.name} has more than the limit of {MOST_PIXELS:,} pixels. Scale it down."
            ) from None
        except Image.UnidentifiedImageError:
            what = "is a HEIC photo" if self.data[8:12] in _HEIF_BRANDS else "cannot be read"
            listed = ", ".join(formats[:-1])
            raise UsageError(f"{self.name} {what}. Use {listed} or {formats[-1]}.") from None
        except Exception as error:  # Each decoder fails in its own way.
            raise UsageError(f"{self.name} is damaged: {str(error).rstrip('.')}.") from None


def _in_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # A plain conversion would clip all above 255.
        values = image if image.mode == "F" else image.convert("I")
        top: Any = values.getextrema()[1]
        full = 65535 if image.mode.startswith("I;16") else _full_scale(top)
        image = values.point(lambda value: value * (255 / full) + 0.5).convert("L")
    if image.mode == "LAB" or (image.mode == "CMYK" and image.info.get("icc_profile")):
        image = _by_profile(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _full_scale(top: float) -> float:
    """Returns the value of white in an image of 32-bit numbers, which does not state it."""
    return next((each for each in (1, 255, 65535) if top <= each), top)


def _by_profile(image: "Image") -> "Image":
    """Inks have a colour only by their profile. One that cannot be used leaves them as they are."""
    from PIL import ImageCms

    try:
        profile = image.info.get("icc_profile")
        own: Any = io.BytesIO(profile) if profile else ImageCms.createProfile("LAB")
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, own, screen, outputMode="RGB") or image
    except (ImageCms.PyCMSError, ImportError):
        return image


def _too_large(name: str) -> UsageError:
    return UsageError(f"{name} is larger than the limit of {format_size(MOST_BYTES)}.")
