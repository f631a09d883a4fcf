"""Images as people save them, and files that are damaged or too large."""

import base64
import io
import random
import struct
import time
import zlib

import numpy as np
import pytest
from PIL import Image
from support.vision import data_url, picture, saved

from offload.base.errors import UsageError
from offload.chat.images.files import MOST_BYTES, ImageFile, data_of, read_image

PHOTO = picture(0, 96, 64)
GREY = PHOTO.convert("L")
ALL = 10**9


def decoded(data, most_pixels=ALL):
    image = ImageFile(data, "It").decode(most_pixels)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def distance(data, expected):
    return np.abs(decoded(data) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF"])
def test_every_format_gives_the_picture(kind):
    assert distance(saved(PHOTO, kind), PHOTO) < 8


# What a camera stores for an upright scene, by the orientation that it notes.
STORED = {
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_turned_photo_is_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(STORED[orientation](np.asarray(PHOTO))), kind, exif=exif)
    assert distance(data, PHOTO) < 8
    assert decoded(data, 48 * 32).shape == (32, 48, 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(mode):
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[:4, :, 3] = 255  # black ink above, and nothing below
    found = decoded(saved(Image.fromarray(pixels).convert(mode)))
    assert (found[:4] == 0).all()
    assert (found[4:] == 255).all()


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize("profile", [None, b"no profile"])
def test_inks_become_their_colours(kind, profile):
    assert distance(saved(PHOTO.convert("CMYK"), kind, icc_profile=profile), PHOTO) < 8


@pytest.mark.parametrize(
    ("kind", "dtype", "scale"),
    [("PNG", "<u2", 257), ("TIFF", ">u2", 257), ("TIFF", "<i4", 257), ("TIFF", "<f4", 1 / 255)],
)
def test_deep_pixels_are_scaled_and_not_clipped(kind, dtype, scale):
    deep = Image.fromarray((np.asarray(GREY).astype(float) * scale).astype(dtype))
    assert distance(saved(deep, kind), GREY) < 0.1


def test_an_animation_gives_its_first_frame():
    assert (
        distance(saved(PHOTO, "PNG", save_all=True, append_images=[picture(1, 96, 64)]), PHOTO) == 0
    )


def test_a_large_photo_is_scaled_down():
    found = decoded(saved(PHOTO.resize((1920, 1280)), "JPEG"), 96 * 64)
    assert np.abs(found - np.asarray(PHOTO)).mean() < 3


def png_claiming(width, height):
    data = bytearray(saved(PHOTO))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (png_claiming(9000, 9000), "9000 by 9000 pixels, and the limit is 64,000,000"),
        (png_claiming(11000, 11000), "11000 by 11000 pixels"),
        (png_claiming(60000, 60000), "more than the limit of 64,000,000 pixels"),
        (png_claiming(4000, 3), "at most 200 times"),
        (b"", "cannot be read. Use JPEG, PNG"),
        (b"<svg/>", "cannot be read"),
        (saved(PHOTO, "EPS"), "cannot be read"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "is a HEIC photo"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_header_is_enough_to_refuse_it(data, complaint):
    with pytest.raises(UsageError, match=complaint):
        ImageFile(data, "It")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP", "GIF"])
def test_half_a_file_is_refused(kind):
    data = saved(PHOTO, kind)
    with pytest.raises(UsageError, match=r"damaged|cannot be read"):
        decoded(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF"])
def test_damage_gives_a_picture_or_a_refusal(kind):
    draw, whole, refused = random.Random(kind), saved(picture(0, 24, 16), kind), 0
    for _ in range(60):
        data = bytearray(whole)
        for _ in range(draw.randint(1, 4)):
            data[draw.randrange(min(len(data), 200))] = draw.randrange(256)
        start = time.process_time()
        try:
            decoded(bytes(data), 1000)
        except UsageError:
            refused += 1
        assert time.process_time() - start < 3
    assert refused


def test_data_urls_as_clients_write_them():
    data = saved(PHOTO)
    text = base64.b64encode(data).decode()
    for url in (
        data_url(data),
        f"DATA:image/jpeg;charset=utf-8;BASE64,{text.rstrip('=')}",
        f"data:;base64,{base64.encodebytes(data).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
        f"data:image/png;base64,{text.replace('+', '%2B')}",
    ):
        assert data_of(url, "It") == data


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("cat.png", "Nothing is fetched"),
        ("data:image/png,abc", "not a data URL"),
        ("data:image/png;base64,é!", "not valid base64"),
        ("data:image/png;base64,A", "not valid base64"),
    ],
)
def test_other_urls_are_refused(url, complaint):
    with pytest.raises(UsageError, match=complaint):
        data_of(url, "It")


def test_a_file_is_read_up_to_the_limit(tmp_path):
    path = tmp_path / "photo"
    with pytest.raises(UsageError, match="Cannot read"):
        read_image(path)
    path.write_bytes(saved(PHOTO, "JPEG"))
    assert Image.open(io.BytesIO(data_of(read_image(path), "It"))).format == "JPEG"
    with path.open("r+b") as file:
        file.truncate(100 * MOST_BYTES)
    with pytest.raises(UsageError, match="larger than the limit of 32"):
        read_image(path)
