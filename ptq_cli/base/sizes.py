"""Sizes in bytes, as people write them."""

import math
import re

from ptq_cli.base.errors import InputError

DEFAULT_ACTIVATION_BYTES = 4_000_000_000

_PREFIXES = " kmgt"


def parse_size(text: str) -> int:
    """Bytes from text such as 5GB (10^9) or 2GiB (2^30)."""
    # Not pydantic's ByteSize, which reads "1,5GB" as 1 byte and "5.GB" as 5, with no error.
    found = re.fullmatch(r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if found is None:
        raise InputError(f"{text!r} is not a size. Write it like 500MB, 5GB or 2GiB.")
    number, prefix, binary = found.groups()
    return round(float(number) * math.pow(1024 if binary else 1000, _PREFIXES.index(prefix or " ")))


def format_size(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, len(_PREFIXES) - 1)
    return f"{nbytes / 1000**power:.1f} {_PREFIXES[power].upper()}B" if power else f"{nbytes} B"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
