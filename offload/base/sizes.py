"""Reading, writing and rounding numbers of bytes."""

import math
import numbers
import re
from dataclasses import dataclass
from decimal import Decimal

from offload.base.errors import UsageError

MB = 10**6
MIB = 2**20

Size = int | float | str


@dataclass(frozen=True)
class ProcessSize:
    """A budget that covers the whole process, as on the command line. None is automatic."""

    size: Size | None
    outside: int = 0  # the bytes that the process takes besides the model


_SIZE = re.compile(r"(\d{1,24}\.?\d*|\.\d+)\s*(?:(%)|([kmgt])(i?)b?|b?)", re.IGNORECASE | re.ASCII)


def parse_size(size: Size, name: str, whole: int | None = None) -> int:
    """Returns the bytes in a number, "12GB", "11.5 GiB", "12g", or a percentage of `whole`."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        if math.isfinite(size) and (float(size) >= 1 or size == 0):  # 0.5 is no way to say half
            return math.floor(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, percent, prefix, binary = match.groups()
        if not percent:
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            count = Decimal(number) * (1024 if binary else 1000) ** power
            if not 0 < count < 1:
                return int(count)
        elif whole is not None and Decimal(number) <= 100:
            return int(Decimal(number) * whole / 100)
    forms = "'12GB', '11.5 GiB', '500m'" + (", '60%'" if whole is not None else "")
    raise UsageError(f"{name}={size!r} is not a size. Write it like {forms} or a number of bytes.")


def format_size(count: float) -> str:
    """Returns a number of bytes as text, with three significant digits and a decimal unit."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale * 0.9995:
            return f"{count / scale:.3g} {unit}"
    return f"{count:.0f} B"


def round_up_for_print(count: int) -> int:
    """Rounds up to a size that `format_size` prints exactly, so a suggested budget is enough."""
    return round_up(count, 10 ** max(len(str(count)) - 3, 0))


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step
