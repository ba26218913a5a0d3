"""Read a CSV file of times that others measured, and describe each row's hardware as a cluster."""

import csv
import dataclasses
import io
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from costmodel.cluster import Cluster
from costmodel.errors import ShardwrightError
from costmodel.presets import GBIT, GIB, Preset, find_preset

# Boards with no preset: the nearest, their memory and its bandwidth, and their share of its power.
_BOARDS = {"h100-96gb-500w": ("H100", 96 * GIB, 2.4e12, 500 / 700)}

Case = TypeVar("Case")


class Inexpressible(Exception):
    """The row is sound, but describes something that Shardwright has no price or no plan for."""


@dataclasses.dataclass(frozen=True)
class Row:
    line: int
    cells: Mapping[str, str]

    def text(self, column: str, default: str | None = None) -> str:
        if not (found := self.cells.get(column) or default) and default is None:
            raise Inexpressible(f"{column} is blank")
        return found or ""

    def number(self, column: str, default: float | None = None) -> float:
        if default is not None and not self.cells.get(column):
            return default
        try:
            value = float(self.text(column))
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise self._refusal(column, "a number above 0")
        return value

    def count(self, column: str, default: int | None = None) -> int:
        if (value := self.number(column, default)) != int(value):
            raise self._refusal(column, "a whole number")
        return int(value)

    def _refusal(self, column: str, wanted: str) -> ShardwrightError:
        return ShardwrightError(
            f"line {self.line}: {column} is {self.cells[column]!r}. Write {wanted}, or leave the "
            "cell blank."
        )


def read_rows(path: Path) -> list[Row]:
    try:
        contents = path.read_bytes()
        is_wide = contents.startswith((b"\xff\xfe", b"\xfe\xff"))
        text = contents.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except OSError as error:
        raise ShardwrightError(f"it can't be read ({error.strerror}). Check the path.") from None
    except csv.Error as error:
        raise ShardwrightError(f"it isn't CSV ({error}). Save it as that.") from None
    filled = [(number, cells) for number, cells in lines if any(cells)]
    if len(filled) < 2:
        raise ShardwrightError("it has no rows. Give a line of column names, and rows under it.")
    columns, rows = [name.lower() for name in filled[0][1]], []
    for number, cells in filled[1:]:
        if any(cells[len(columns) :]):
            raise ShardwrightError(
                f"line {number} has {len(cells)} cells for {len(columns)} columns. Put a cell "
                f"that holds {delimiter!r} in quotes."
            )
        rows.append(Row(number, dict(zip(columns, cells + [""] * len(columns), strict=False))))
    return rows


def expressed(
    rows: Iterable[Row], read: Callable[[Row], Case], defaults: Mapping[str, str] | None = None
) -> tuple[dict[int, Case], dict[int, str]]:
    """By line, what the rows describe, and why the others are left out."""
    cases, reasons = {}, {}
    for row in rows:
        filled = {column: cell for column, cell in row.cells.items() if cell}
        try:
            cases[row.line] = read(Row(row.line, {**(defaults or {}), **filled}))
        except Inexpressible as reason:
            reasons[row.line] = str(reason)
    return cases, reasons


def cluster_of(
    known: Mapping[str, Preset], gpu: str, nodes: int, per_node: int, network_gbit: float
) -> Cluster:
    """With a `network_gbit` of 0, the network is the preset's."""
    preset = _preset(known, gpu)
    if network_gbit:
        network = dataclasses.replace(preset.inter_node, bandwidth_bytes_per_s=network_gbit * GBIT)
        preset = dataclasses.replace(preset, inter_node=network)
    return preset.cluster(nodes, per_node)


def _preset(known: Mapping[str, Preset], gpu: str) -> Preset:
    if gpu.lower() in _BOARDS:
        like, memory_bytes, bandwidth, power = _BOARDS[gpu.lower()]
        preset = known[like].with_device(gpu, memory_bytes, bandwidth)
        # Power goes with the cube of the clock, as the voltage follows it.
        rates = tuple((dtype, rate * power ** (1 / 3)) for dtype, rate in preset.device.flops_per_s)
        return dataclasses.replace(
            preset, device=dataclasses.replace(preset.device, flops_per_s=rates)
        )
    words = gpu.upper().replace("_", "-").replace(" ", "-").split("-")
    words = [word for word in words if not word.startswith(("NVIDIA", "SXM", "HBM"))]
    for name in words, [word for word in words if not word.endswith("GB")]:
        try:
            return known[find_preset("-".join(name)).device.name]
        except ShardwrightError:
            continue
    raise Inexpressible(f"there is no preset for {gpu}")
