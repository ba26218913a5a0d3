"""Between a plan's records and JSON values. The tables here define format 2.

A key names the field of the same name, or else is written `key=field`. So a field may be renamed,
but a key may not. A new key needs a default. One that goes or changes its meaning needs a new
format, and a migration.
"""

import functools
import hashlib
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from costmodel.cluster import Cluster, Device, Link
from costmodel.collectives import Collective
from costmodel.communicators import Communicator
from costmodel.layout import Placement
from costmodel.memory import Memory
from costmodel.redistribution import Reshard
from planner.plan import program, rationale
from planner.plan.outputs import CallOutputs

_Record = TypeVar("_Record")

_OBJECTS: dict[type, str] = {
    program.PlanData: """cluster mode optimizer alltoall memory_limit_bytes model_ops program blocks
        baselines lower_bound_s ops_without_rule warnings capture_s search_s precision model
        digest outputs compiled reduce_dtype model_flops""",
    program.ModelFlops: "total in_cudnn in_attention",
    CallOutputs: "kept left_out held_bytes",
    Cluster: "name nodes devices_per_node device intra_node inter_node basis expected_error",
    Device: """name kind memory_bytes flops_per_s memory_bandwidth_bytes_per_s launch_s overlap
        matmul_efficiency attention_efficiency convolution_efficiency memory_efficiency kernel_s
        parameter_s step_s forward_element_s backward_element_s capability host_memory_bytes
        host_bandwidth_bytes_per_s host_link_bytes_per_s kernel_overlap matmul_tail attention_tail
        softmax_share attention_setup""",
    Link: """bandwidth_bytes_per_s latency_s efficiency overhead_s ramp own_block switch_efficiency
        rail_ramp stall""",
    program.Baseline: "style mesh step_time_s peak_memory_bytes fits stages",
    program.Program: "graph mesh ops micro_batches stages time_s communicators rationale",
    Communicator: "axes stages overlapped is_default all_to_all sends",
    program.PlannedOp: """name kind source is_major splits inputs outputs exchanges forward_s
        backward_s optimizer_s memory recomputed recompute_s on_host transfer_s host_bytes
        stages positions""",
    program.PlannedInput: "op output layout reshards policy overlapped coalesced",
    program.PlannedOutput: "shape dtype layout reshards policy overlapped coalesced",
    Reshard: """kind axes layout bytes forward_s backward_s widens forward_runs backward_runs chunks
        hidden_s""",
    program.Stage: "events times buckets sent virtual",
    program.VirtualStage: "times before after send_s return_s",
    program.PlannedBucket: "parameters all_reduce overlapped",
    program.Sent: "op output bytes returns_gradient",
    rationale.Rationale: "choices obstacles code holders",
    rationale.Choice: "ops chosen runner_ups inputs_decide is_inserted",
    rationale.Candidate: "splits inputs outputs own_s redistribution_s collectives memory_bytes",
    rationale.Obstacle: "split size parts ops",
}
# A plan has many of these, so each is written as an array.
_ARRAYS: dict[type, str] = {
    program.Event: """phase part op collective start_s time_s memory runs is_repeat launched_s
        hidden_s""",
    program.PassTimes: "first_forward_s forward_s backward_s last_backward_s final_s",
    Collective: "kind axes bytes time_s backward hidden_s",
    Memory: """parameter_bytes gradient_bytes optimizer_bytes activation_bytes gathered_bytes
        temporary_bytes""",
}
FIELDS = {
    kind: {word.partition("=")[0]: word.rpartition("=")[2] for word in text.split()}
    for kind, text in (_OBJECTS | _ARRAYS).items()
}
_AS_THEY_ARE = frozenset((int, str, bool, type(None)))


class UnknownField(Exception):
    pass


def checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def encode(record: object, kind: type) -> Any:
    done: dict[int, Any] = {}  # by id, since alike ops share their layouts and reshards

    def encoded(value: Any, kind: type) -> Any:
        if isinstance(value, float):  # tools that rewrite JSON turn 1.0 into 1; the checksum holds
            return int(value) if value.is_integer() else value
        if id(value) in done:
            return done[id(value)]
        if kind is Placement:
            found: Any = str(value)
        elif kind in FIELDS or kind is tuple:
            parts = [getattr(value, x) for x in FIELDS[kind].values()] if kind in FIELDS else value
            found = [x if type(x) in _AS_THEY_ARE else encoded(x, type(x)) for x in parts]
            found = dict(zip(FIELDS[kind], found, strict=True)) if kind in _OBJECTS else found
        else:
            raise TypeError(f"a plan file can't hold a {kind.__name__}")
        done[id(value)] = found
        return found

    return encoded(record, kind)


def decode(value: Any, kind: type[_Record]) -> _Record:
    """Raises UnknownField, or for any other fault KeyError, TypeError or ValueError."""
    return _decoder(kind)(value)  # type: ignore[arg-type]


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    if kind in (int, str, bool, float):
        return functools.partial(_checked, kind)
    if kind is Placement:
        return functools.lru_cache(maxsize=1024)(Placement.parse)
    if kind in FIELDS:
        hints = typing.get_type_hints(kind)
        fields = {key: (name, _decoder(hints[name])) for key, name in FIELDS[kind].items()}
        return functools.partial(_record, kind, fields)
    parts = typing.get_args(kind)
    first = _decoder(parts[0])
    if isinstance(kind, types.UnionType):
        return lambda value: None if value is None else first(value)
    if parts[-1] is ...:
        return lambda value: tuple(map(first, _checked(list, value)))
    return lambda value: tuple(
        _decoder(part)(item) for part, item in zip(parts, value, strict=True)
    )


def _record(kind: type, fields: dict[str, tuple[str, Callable[[Any], Any]]], value: Any) -> Any:
    if kind in _ARRAYS and type(value) is list:
        value = dict(zip(fields, value, strict=True))
    if unknown := _checked(dict, value).keys() - fields.keys():
        raise UnknownField(f"{min(unknown)!r:.40}")
    return kind(**{fields[key][0]: fields[key][1](held) for key, held in value.items()})


def _checked(kind: type, value: Any) -> Any:
    if type(value) is kind:
        return value
    if kind is float and type(value) is int:
        return float(value)
    raise TypeError(f"{value!r:.40} is not of type {kind.__name__}")
