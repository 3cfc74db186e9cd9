"""Numbers of bytes, as people write them."""

from __future__ import annotations

import re
from decimal import Decimal
from numbers import Integral
from typing import Final, Literal, TypeAlias

from fissile.errors import InputError

LEAST: Final = "min"
Budget: TypeAlias = int | Literal["min"] | None

_PREFIXES = "kmgt"
_SIZE = re.compile(rf"(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])(i?))?(?:b|bytes?)?")


def parse_budget(memory: object) -> Budget:
    """Bytes, "96KiB", "2 GB", "96k" or "min". kB and k are 1000; KiB is 1024."""
    if memory is None:
        return None
    whole = isinstance(memory, Integral) or (isinstance(memory, float) and memory.is_integer())
    text = str(int(memory)) if whole and not isinstance(memory, bool) else str(memory)  # type: ignore[call-overload]
    text = text.strip().lower().replace("_", "")
    if text == LEAST:
        return LEAST
    if not (match := _SIZE.fullmatch(text)):
        raise InputError(
            f'memory is {memory!r}; give bytes, a size such as "96KiB" or "2 GB", or "min"'
        )
    number, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    return int(Decimal(number) * unit)


def format_size(nbytes: int) -> str:
    """Rounded up, so that the text, given as a budget, holds that many bytes."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if not power:
        return f"{nbytes} B"
    digits = 2 if nbytes < 10 * 1024**power else 1 if nbytes < 100 * 1024**power else 0
    scaled = -(-nbytes * 10**digits // 1024**power)
    return f"{scaled / 10**digits:g} {_PREFIXES[power - 1].upper()}iB"
