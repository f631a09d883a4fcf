import random

import numpy
import pytest

from offload import OffloadError
from offload.base.sizes import format_size, parse_size, round_up_for_print


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("12GB", 12 * 10**9),
        ("11.5 GiB", int(11.5 * 2**30)),
        ("12g", 12 * 10**9),
        (" 500 mb ", 500 * 10**6),
        ("1Ti", 2**40),
        (".5G", 500_000_000),
        ("1.07GB", 1_070_000_000),
        ("60%", 600),
        ("4096", 4096),
        (2e9, 2 * 10**9),
        (numpy.int64(7), 7),
    ],
)
def test_sizes_as_people_write_them(text, expected):
    assert parse_size(text, "ram", whole=1000) == expected


@pytest.mark.parametrize(
    "text", ["", "GB", "2 gigs", "1,5GB", "-1GB", "2GBB", "150%", -1, float("nan"), True, [2]]
)
def test_a_misspelt_size_names_the_argument(text):
    with pytest.raises(OffloadError, match=r"ram=.*12GB"):
        parse_size(text, "ram", whole=1000)


def test_a_suggested_size_is_enough_when_typed_back():
    rng = random.Random(0)
    for _ in range(2000):
        needed = int(10 ** rng.uniform(0, 13))
        typed = parse_size(format_size(round_up_for_print(needed)), "ram")
        assert needed <= typed <= needed * 1.011
