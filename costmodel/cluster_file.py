"""Read the `cluster` option: a name such as "2x8xH100", or a TOML cluster file."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from costmodel.cluster import Cluster, Device, Link
from costmodel.errors import ShardwrightError
from costmodel.presets import GPU_LAUNCH_S, GPU_OVERLAP, GPUS_PER_NODE, find_preset
from costmodel.units import parse_bandwidth, parse_flops, parse_seconds, parse_size

FORMAT = 1
DTYPES = ("bfloat16", "float16", "float32", "float64")

# Every key of every table, with the example that errors show. "" is the top level.
_KEYS: dict[str, Mapping[str, str]] = {
    "": {
        "format": str(FORMAT),
        "nodes": "2",
        "devices_per_node": "8",
        "device": "",
        "intra_node": "",
        "inter_node": "",
    },
    "device": {
        "preset": '"H100"',
        "memory": '"80 GiB"',
        "flops": '"989 TFLOP/s"',
        "memory_bandwidth": '"3.35 TB/s"',
        "overlap": "0.85",
    },
    "device.flops": dict.fromkeys(DTYPES, '"989 TFLOP/s"'),
    "intra_node": {"bandwidth": '"450 GB/s"', "latency": '"3 us"'},
    "inter_node": {"bandwidth": '"400 Gb/s"', "latency": '"10 us"'},
}
_NAME = re.compile(r"(?:(?:(\d{1,9})\s*[x×]\s*)?(\d{1,9})\s*[x×]\s*)?([^./\\]+)", re.IGNORECASE)
_MISPLACED_COUNT = re.compile(r"^[-+\dx×]|\d\s*[x×]\s*\d+$", re.IGNORECASE)  # 8H100, H100x8

Value = TypeVar("Value")


def load_cluster(spec: str | os.PathLike[str] | Cluster) -> Cluster:
    """The cluster that `spec` names or holds."""
    if isinstance(spec, Cluster):
        return spec
    if isinstance(spec, os.PathLike):
        return _from_file(Path(spec))
    if not isinstance(spec, str) or not spec.strip():
        raise ShardwrightError(
            f"cluster is {spec!r}. Give a name such as 8xH100, 2x8xH100 or 4xcpu, or the path of "
            "a cluster file."
        )
    match = _NAME.fullmatch(spec.strip())
    if match is None:
        return _from_file(Path(spec))
    try:
        return _from_name(*match.groups())
    except ShardwrightError as error:
        # A valid name wins over a file, so that it means the same in every folder.
        if os.path.exists(spec):
            return _from_file(Path(spec))
        raise ShardwrightError(f"cluster {spec!r}: {error}") from None


def _from_name(nodes: str | None, devices: str | None, preset_name: str) -> Cluster:
    if _MISPLACED_COUNT.search(preset_name):
        raise ShardwrightError("write counts and then a device, as in 8xH100 or 2x8xH100.")
    preset = find_preset(preset_name)
    node_count, device_count = int(nodes or 1), int(devices or 1)
    if node_count == 0 or device_count == 0:
        raise ShardwrightError("it has no devices. Give counts of 1 or more, as in 2x8xH100.")
    if nodes is None and preset.device.kind == "cuda" and device_count > GPUS_PER_NODE:
        # Pricing 64xH100 as one node would hide the network, which decides most plans.
        if device_count % GPUS_PER_NODE:
            raise ShardwrightError(
                f"{device_count} GPUs don't fill nodes of {GPUS_PER_NODE}. Give the number of "
                f"nodes first, as in 1x{device_count}x{preset.device.name}."
            )
        return preset.cluster(device_count // GPUS_PER_NODE, GPUS_PER_NODE)
    return preset.cluster(node_count, device_count)


def _from_file(path: Path) -> Cluster:
    try:
        return _cluster(path.name, _read(path))
    except ShardwrightError as error:
        raise ShardwrightError(f"cluster file {path}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        problem = "no such file. Check the path, or give a name such as 8xH100."
    except IsADirectoryError:
        problem = "this is a folder. Give the path of a TOML file, or a name such as 8xH100."
    except OSError as error:
        problem = f"can't be read ({error.strerror}). Check the path and its permissions."
    except UnicodeDecodeError:
        problem = "this is not UTF-8 text. Save it as UTF-8."
    except tomllib.TOMLDecodeError as error:
        problem = (
            f"not valid TOML: {error}. Write each setting once, on its own line, with plain "
            'spaces and straight quotes around text, as in memory = "80 GiB".'
        )
    raise ShardwrightError(problem)


class _Table:
    """One table of the file, which refuses unknown keys and names its keys in errors."""

    def __init__(self, name: str, values: object) -> None:
        if not isinstance(values, dict):
            raise ShardwrightError(
                f"{name} is {values!r}, but must be a table. Write a line [{name}], and under it "
                f"its keys: {', '.join(_KEYS[name])}."
            )
        self.name = name
        self.values: dict[str, Any] = values
        for key in values:
            if key not in _KEYS[name]:
                raise ShardwrightError(f"unknown key {key!r} {_place(name)}. {self._hint(key)}")

    def table(self, key: str) -> "_Table":
        return _Table(self._path(key), self.values.get(key, {}))

    def get(self, key: str, parse: Callable[[Any, str], Value], default: Value | None) -> Value:
        if key in self.values:
            return parse(self.values[key], self._path(key))
        if default is not None:
            return default
        or_preset = ", or name a preset under [device]" if self.name else ""
        raise ShardwrightError(
            f"{self._path(key)} is missing. Add a line such as {key} = {_KEYS[self.name][key]} "
            f"{_place(self.name)}{or_preset}."
        )

    def _path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def _hint(self, key: str) -> str:
        homes = [_place(name) for name, keys in _KEYS.items() if key in keys]
        nearest = difflib.get_close_matches(key.lower(), _KEYS[self.name], n=1, cutoff=0.5)
        hints = [f"Did you mean {known!r}?" for known in nearest]
        if homes:
            hints.append(f"{key!r} belongs {' or '.join(homes)}.")
        return " ".join(hints) or f"The keys there are {', '.join(_KEYS[self.name])}."


def _place(table: str) -> str:
    return f"under [{table}]" if table else "at the top of the file"


def _cluster(name: str, document: dict[str, Any]) -> Cluster:
    # Before the keys are checked, as a newer format may well have new ones.
    if _count(document.get("format", FORMAT), "format") > FORMAT:
        raise ShardwrightError(
            f"it has format {document['format']}, and this version of shardwright reads format "
            f"{FORMAT}. Upgrade shardwright."
        )
    top = _Table("", document)
    device, intra_node, inter_node = map(top.table, ("device", "intra_node", "inter_node"))
    top.get("format", _count, None)
    # A file that describes a network most likely forgot its node count.
    nodes = top.get("nodes", _count, None if inter_node.values else 1)
    devices_per_node = top.get("devices_per_node", _count, None)
    preset = find_preset(str(device.values["preset"])) if "preset" in device.values else None
    parsed_device = _device(device, preset.device if preset else None)
    intra_link = _link(intra_node, preset.intra_node if preset else None)
    inter_link = None
    if nodes > 1 or inter_node.values:
        inter_link = _link(inter_node, preset.inter_node if preset else None)
    return Cluster(
        name, nodes, devices_per_node, parsed_device, intra_link, inter_link if nodes > 1 else None
    )


def _device(table: _Table, base: Device | None) -> Device:
    """With no preset to say otherwise, the device is taken to be a GPU."""
    return Device(
        name=base.name if base else "device",
        kind=base.kind if base else "cuda",
        memory_bytes=table.get("memory", parse_size, base.memory_bytes if base else None),
        flops_per_s=tuple(sorted(_rates(table, dict(base.flops_per_s) if base else {}).items())),
        memory_bandwidth_bytes_per_s=table.get(
            "memory_bandwidth", parse_bandwidth, base.memory_bandwidth_bytes_per_s if base else None
        ),
        launch_s=base.launch_s if base else GPU_LAUNCH_S,
        overlap=table.get("overlap", _share, base.overlap if base else GPU_OVERLAP),
    )


def _rates(device: _Table, base: dict[str, float]) -> dict[str, float]:
    flops = device.values.get("flops", {})
    if isinstance(flops, dict) and (flops or base):
        by_dtype = device.table("flops")
        return base | {dtype: by_dtype.get(dtype, parse_flops, None) for dtype in flops}
    return dict.fromkeys(DTYPES, device.get("flops", parse_flops, None))


def _link(table: _Table, base: Link | None) -> Link:
    return Link(
        table.get("bandwidth", parse_bandwidth, base.bandwidth_bytes_per_s if base else None),
        table.get("latency", parse_seconds, base.latency_s if base else None),
    )


def _share(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ShardwrightError(
            f"{what} is {value!r}. Write a number from 0 to 1, without quotes, as in "
            f"overlap = {_KEYS['device']['overlap']}."
        )
    return float(value)


def _count(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ShardwrightError(
            f"{what} is {value!r}. Write a whole number of 1 or more, without quotes, as in "
            f"{what} = {_KEYS[''][what]}."
        )
    return value
