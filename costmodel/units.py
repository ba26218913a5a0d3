"""Sizes, rates and times as people write them: "80 GiB", "400 Gb/s", "989 TFLOP/s", "3 us".

Each parser takes `what`, the name of the setting, for its error.
"""

import math
import re
from collections.abc import Mapping

from costmodel.errors import ShardwrightError

_QUANTITY = re.compile(r"([-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*([^\d.,]*)")

_DECIMAL = {"": 1e0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BINARY = {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40, "Pi": 2.0**50}

# Case matters only where it tells bits from bytes.
_SIZE_UNITS = {f"{prefix}B": scale for prefix, scale in (_DECIMAL | _BINARY).items()}
_SIZE_UNITS |= {unit.lower(): scale for unit, scale in _SIZE_UNITS.items()}
_SIZE_UNITS |= {f"{prefix.upper()}B": scale for prefix, scale in _BINARY.items()}
_BANDWIDTH_UNITS = {
    f"{prefix}{unit}": scale * unit_bytes
    for prefix, scale in (_DECIMAL | _BINARY).items()
    for unit, unit_bytes in (
        ("B/s", 1),
        ("Bps", 1),
        ("b/s", 1 / 8),
        ("bps", 1 / 8),
        ("bit/s", 1 / 8),
    )
}
_FLOPS_UNITS = {
    f"{prefix.lower()}{unit}": scale
    for prefix, scale in _DECIMAL.items()
    for unit in ("flop/s", "flops", "flops/s")
}
_COUNT_UNITS = {"": 1e0, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_TIME_UNITS = {
    "s": 1.0,
    "ms": 1e-3,
    "us": 1e-6,
    "\N{MICRO SIGN}s": 1e-6,
    "\N{GREEK SMALL LETTER MU}s": 1e-6,
    "ns": 1e-9,
}


def parse_bytes(value: str | int | float, what: str) -> int:
    """A size such as "40GiB" or "40 GB", or a plain number of bytes."""
    example = '"40 GiB", "40 GB" or a number of bytes'
    return _whole_bytes(_parse(value, what, _SIZE_UNITS | {"": 1.0}, example), value, what)


def parse_size(value: object, what: str) -> int:
    """Bytes, where the unit is required: in a cluster file, a bare 80 is never meant as bytes."""
    return _whole_bytes(_parse(value, what, _SIZE_UNITS, '"80 GiB" or "80 GB"'), value, what)


def parse_count(value: object, what: str) -> float:
    """A number such as "100B", "1.5T" or "2e9"."""
    return _parse(value, what, _COUNT_UNITS, "100B, 1.5T or 2e9", ignore_case=True)


def parse_bandwidth(value: object, what: str) -> float:
    """Bytes per second. Gb is bits and GB is bytes."""
    return _parse(value, what, _BANDWIDTH_UNITS, '"450 GB/s" (bytes) or "400 Gb/s" (bits)')


def parse_flops(value: object, what: str) -> float:
    """Floating-point operations per second."""
    return _parse(value, what, _FLOPS_UNITS, '"989 TFLOP/s"', ignore_case=True)


def parse_seconds(value: object, what: str) -> float:
    """A time in s, ms, us or ns."""
    time_s = _parse(value, what, _TIME_UNITS, '"3 us" or "0.5 ms"')
    return float(f"{time_s:.15g}")  # 10 us is 1e-05 in a plan file, not 9.999999999999999e-06


def parse_delay(value: object, what: str) -> float:
    """A time that may be 0. Zero needs no unit."""
    is_zero = re.fullmatch(r"0+(\.0*)?\s*(\w?s)?", str(value).strip())
    return 0.0 if is_zero else parse_seconds(value, what)


def format_bytes(size_bytes: float) -> str:
    """Three significant digits in binary units, such as "74.6 GiB"."""
    if abs(size_bytes) < 999.5:
        return f"{size_bytes:.0f} B"
    return _format(size_bytes, {f"{prefix}B": scale for prefix, scale in _BINARY.items()})


def format_seconds(time_s: float) -> str:
    """Three significant digits, such as "12.3 ms"."""
    return _format(time_s, {unit: _TIME_UNITS[unit] for unit in ("ns", "us", "ms", "s")})


def _parse(
    value: object, what: str, units: Mapping[str, float], example: str, ignore_case: bool = False
) -> float:
    def refuse(problem: str) -> ShardwrightError:
        return ShardwrightError(f"{what} is {value!r}, which {problem}. Write it like {example}.")

    match = _QUANTITY.fullmatch(str(value).strip())
    if match is None:
        if isinstance(value, str) and "," in value:
            raise refuse("has a comma; that could mean thousands or decimals")
        raise refuse("is not a finite number with a unit")
    unit = "".join(match[2].split())
    scale = units.get(unit.lower() if ignore_case else unit)
    if scale is None:
        raise refuse(f"can't be measured in {unit!r}" if unit else "has no unit")
    amount = float(match[1]) * scale
    if not 0 < amount < math.inf:
        raise refuse("is not a finite amount above zero")
    return amount


def _whole_bytes(amount: float, value: object, what: str) -> int:
    if amount < 1:
        raise ShardwrightError(
            f'{what} is {value!r}, which is less than one byte. Write it like "40 GiB".'
        )
    return round(amount)


def _format(amount: float, units: Mapping[str, float]) -> str:
    """Use the first of the ascending `units` in which `amount` rounds to less than 1000."""
    largest = list(units)[-1]
    if amount == 0 or not math.isfinite(amount):
        return f"{amount:.0f} {largest}"
    unit = next((unit for unit, scale in units.items() if abs(amount) < 999.5 * scale), largest)
    rounded = float(f"{amount / units[unit]:.3g}")
    decimals = max(0, 2 - math.floor(math.log10(abs(rounded))))
    return f"{rounded:.{decimals}f} {unit}"
