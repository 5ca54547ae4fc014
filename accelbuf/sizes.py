"""Byte counts, as people type and read them."""

import math
import numbers
import re
from collections.abc import Callable
from fractions import Fraction

from accelbuf.errors import UsageError

KiB, MiB, GiB = 2**10, 2**20, 2**30

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:(%)|([kmgt])(i?)b?|b|bytes?)?")


def parse_size(size: object, what: str, total: Callable[[], int]) -> int:
    """Bytes in `size`. "GB" is decimal, "GiB" binary, and "50%" a share of `total()`."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        value = float(size)
        if value == 0 or 1 <= value < math.inf:
            return int(value)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        number, percent, prefix, binary = match.groups()
        if not percent:
            power = "kmgt".index(prefix) + 1 if prefix else 0
            return int(Fraction(number) * (1024 if binary else 1000) ** power)
        if Fraction(number) <= 100:
            return int(Fraction(number) * total() / 100)
    raise UsageError(
        f"{what}={size!r} is not a size. Give a number of bytes, or text such as "
        "'200MiB', '1.5 GB' or '50%' (at most 100%)."
    )


def format_size(nbytes: int, *, round_up: bool = False) -> str:
    """A size as text that `parse_size` reads. With `round_up`, it is never less than `nbytes`."""
    for unit, name in ((2**40, "TiB"), (GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if nbytes >= unit:
            digits = 2 if nbytes < 10 * unit else 1
            scaled = Fraction(nbytes * 10**digits, unit)
            return f"{(math.ceil(scaled) if round_up else round(scaled)) / 10**digits:g} {name}"
    return f"{nbytes} B"


def suggest_size(nbytes: int) -> str:
    """A size for an error message: rounded up as an argument to type, and then in exact bytes."""
    return f"'{format_size(nbytes, round_up=True).replace(' ', '')}' ({nbytes} bytes)"
