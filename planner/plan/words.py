"""Formats the parts of a plan as text, so that every view and message spells them alike."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from costmodel.collectives import Collective
from costmodel.layout import Axes, Shape
from costmodel.memory import Memory
from costmodel.units import format_bytes, format_seconds

Row = Sequence[str]

_COUNT_UNITS = (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")


def printable(text: str) -> str:
    """Escapes control characters, so that a module's name can't drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def mesh_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def tuple_text(counts: tuple[object, ...]) -> str:
    return str(counts).replace(" ", "")


def split_words(splits: Iterable[str]) -> tuple[str, ...]:
    """An op's `splits` as they are shown. Plan files store `whole` for a replicated op."""
    return tuple("replicated" if word == "whole" else word for word in splits)


def splits_text(splits: Iterable[str]) -> str:
    return " x ".join(split_words(splits))


def kind_text(kind: str) -> str:
    return kind.replace("_", "-")


def axes_text(axes: Axes) -> str:
    if not axes:
        return "the links between stages"
    return f"{'axis' if len(axes) == 1 else 'axes'} {', '.join(map(str, axes))}"


def numbers_text(numbers: Sequence[int]) -> str:
    """Abbreviates ascending numbers, as in `0–3`, `0, 3` or `0, 8, 16 … 56`."""
    if len(numbers) > 1 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]}–{numbers[-1]}"
    if len(numbers) > 4:
        return f"{', '.join(map(str, numbers[:3]))} … {numbers[-1]}"
    return ", ".join(map(str, numbers))


def listed(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {numbers_text(numbers)}"


def stages_text(stages: Iterable[int]) -> str:
    numbers = sorted(set(stages))
    return listed("stage", numbers) if numbers else ""


def grid_text(stages: int, mesh: Shape) -> str:
    return f"{stages} stages of {mesh_text(mesh)}" if stages > 1 else mesh_text(mesh)


def some(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def count_text(count: float) -> str:
    """Three significant digits, as in `8.03B` or `125M`."""
    rounded = float(f"{count:.3g}")
    scale, unit = next((x for x in _COUNT_UNITS if rounded >= x[0]), (1.0, ""))
    return f"{rounded / scale:g}{unit}"


def rate_text(rate: float) -> str:
    """Three significant digits with no unit, as in `9,810` or `0.25`."""
    return f"{float(f'{rate:.3g}'):,.0f}" if rate >= 100 else f"{rate:.3g}"


def count_calls(calls: Iterable[Collective]) -> str:
    """Counts collectives by kind, as in `2 all-gather, 1 all-reduce`."""
    counts = Counter(kind_text(call.kind) for call in calls)
    return ", ".join(f"{count} {kind}" for kind, count in counts.most_common())


def memory_parts(memory: Memory) -> dict[str, int]:
    names = "parameters", "gradients", "optimizer state", "activations", "weight copies"
    return dict(zip((*names, "temporaries"), memory.parts, strict=True))


def memory_text(memory: Memory) -> str:
    return ", ".join(f"{name} {format_bytes(n)}" for name, n in memory_parts(memory).items() if n)


def percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def seconds_change(change_s: float) -> str:
    """A signed time. Up to a picosecond is rounding error, and reads `same`."""
    return _signed(format_seconds(abs(change_s)), change_s) if abs(change_s) > 1e-12 else "same"


def bytes_change(change_bytes: int) -> str:
    return _signed(format_bytes(abs(change_bytes)), change_bytes) if change_bytes else "same"


def _signed(size: str, change: float) -> str:
    return ("+" if change > 0 else "-") + size


def table(rows: Sequence[Row]) -> list[str]:
    """Aligns rows of cells in columns. A row of one cell is a heading, and sets no width."""
    columns = itertools.zip_longest(*(row for row in rows if len(row) > 1), fillvalue="")
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
