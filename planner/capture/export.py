"""Runs `torch.export` on a model whose tensors are fakes, and keeps what the result assumes."""

import contextlib
import enum
import logging
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from costmodel.errors import ShardwrightError, first_line
from costmodel.layout import Shape
from planner import limits, torch_internals
from planner.capture import frozen
from planner.capture.batch import Batch, Form, LossFunction, call_model, compute_loss
from planner.capture.opaque import OpaqueCall
from planner.capture.recording import Recording, Tensors, record
from planner.capture.slots import Slot, tensor_slots
from planner.capture.tracer import HOOK_ADVICE, Tracer
from planner.capture.updates import Backup, Update
from planner.collector import paused
from planner.kinds import PARAMETER

_NOISY_LOGGERS = (
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.proxy_tensor",
    "torch._subclasses.fake_tensor",
    "torch._export.non_strict_utils",
)


class Purpose(enum.Enum):
    TRAIN = enum.auto()
    EVALUATE = enum.auto()
    PREDICT = enum.auto()


@dataclass(frozen=True)
class Subject:
    """The model to capture. The last two fields describe one whose weights were taken over.

    In mixed precision, 16-bit parameters and buffers count as float32.
    """

    model: nn.Module
    loss_fn: LossFunction | None = None
    mixes: bool = False
    global_shapes: Mapping[str, Shape] = field(default_factory=dict)
    former_parameters: Mapping[str, torch.Tensor] = field(default_factory=dict)

    def describe(self, slot: Slot) -> tuple[Shape, torch.dtype, bool]:
        shape = self.global_shapes.get(slot.name, tuple(slot.tensor.shape))
        dtype = slot.tensor.dtype
        if self.mixes and dtype in (torch.bfloat16, torch.float16):
            dtype = torch.float32
        return shape, dtype, slot.tensor.requires_grad


@dataclass
class Trace:
    """An exported program. Its inputs are the model's tensors and then the batch's; its outputs
    are the results and then the tensors that forward assigned to modules."""

    purpose: Purpose
    form: Form
    tensors: dict[str, tuple[str, tuple[Shape, torch.dtype, bool]]]
    mixes: bool
    recording: Recording = field(init=False)
    calls: list[OpaqueCall] = field(default_factory=list)
    spans: list[tuple[str, Any]] = field(default_factory=list)
    assigned: list[str] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    output_structure: Any = None
    sizes: list[list[Any]] = field(default_factory=list)  # of the batch: numbers or symbols
    conditions: list[Any] = field(default_factory=list)  # on those symbols
    variables: list[tuple[Mapping[str, Any], str]] = field(default_factory=list)

    def unread_buffers(self) -> set[str]:
        """Those that the program doesn't take, so that their shapes may change."""
        held = zip(self.tensors.items(), self.recording.state, strict=True)
        return {name for (name, (kind, _)), node in held if kind != PARAMETER and not node.users}

    def bind(self, shapes: Sequence[Shape]) -> dict[Any, int] | None:
        """The symbols' values for a batch of these shapes, if the trace holds for it."""
        bindings: dict[Any, int] = {}
        for sizes, shape in zip(self.sizes, shapes, strict=True):
            for size, actual in zip(sizes, shape, strict=True):
                if getattr(size, "is_Symbol", False):
                    # Export assumes that a symbolic size is at least 2.
                    if actual < 2 or bindings.setdefault(size, actual) != actual:
                        return None
                elif size != actual:
                    return None
        relevant = (check for check in self.conditions if check.free_symbols <= bindings.keys())
        return bindings if all(check.subs(bindings) for check in relevant) else None


@paused()
def export(
    subject: Subject,
    batch: Batch,
    shapes: Sequence[Shape],
    purpose: Purpose,
    *,
    pinned: Sequence[str] = (),
    symbolic: bool = False,
) -> Trace:
    """Trace one forward pass on a batch of this form and these global shapes."""
    model = subject.model
    slots = tensor_slots(model)
    tensors = {name: (slot.kind, subject.describe(slot)) for name, slot in slots.items()}
    trace = Trace(purpose, batch.form, tensors, subject.mixes)
    for name, slot in slots.items():
        if subject.mixes and slot.kind == PARAMETER and slot.tensor.dtype == torch.float64:
            raise ShardwrightError(
                f"'{name}' is float64, and precision bf16 keeps float32 master weights. Pass "
                "model.float(), or leave precision out."
            )
    conditions: list[Any] = []

    def forward(recorder: torch_internals.Recorder, state: Tensors, inputs: Tensors) -> Tensors:
        trace.sizes = [[torch_internals.expression(size) for size in x.shape] for x in inputs]
        conditions.extend(map(torch_internals.shape_conditions, inputs[:1]))
        fakes = dict(zip(slots, state, strict=True))
        return _run(subject, trace, recorder, slots, fakes, inputs, pinned)

    own = [like for _, like in tensors.values()]
    given = [(shape, dtype, False) for shape, dtype in zip(shapes, batch.form.dtypes, strict=True)]
    backup, before = Backup(model), frozen.model_snapshot(model)
    try:
        with (
            _quiet(),
            torch_internals.unobserved(),
            torch.inference_mode(False),
            torch.set_grad_enabled(purpose is Purpose.TRAIN),
        ):
            trace.recording = record(forward, own, given, symbolic=symbolic)
    except ShardwrightError:
        raise
    except Exception as error:
        raise ShardwrightError(
            f"torch.export can't capture this model: {first_line(error)}"
        ) from error
    finally:
        backup.restore()
    for name in frozen.changed(before, frozen.model_snapshot(model)):  # too deep to undo
        raise _frozen_state(name)
    if symbolic:
        trace.conditions = [check for listed in conditions for check in listed()]
    return trace


def refuse_what_capture_drops(model: nn.Module, slots: Mapping[str, Slot]) -> None:
    limits.check_tensors(len(slots))
    if any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")):
        raise ShardwrightError(
            "torch.autocast is on, and a captured model keeps its own dtypes. Call Shardwright "
            "outside the autocast block, with precision='bf16'."
        )
    holders: list[tuple[str, nn.Module | torch.Tensor]] = list(model.named_modules())
    for name, holder in holders + [(name, slot.tensor) for name, slot in slots.items()]:
        if torch_internals.has_gradient_hooks(holder):
            raise ShardwrightError(
                f"'{name or type(model).__name__}' has a gradient hook, which capture would drop. "
                + HOOK_ADVICE
            )
        if isinstance(holder, torch.Tensor) and nn.parameter.is_lazy(holder):
            raise ShardwrightError(
                f"'{name}' is lazy and has no shape yet. Run the model once first."
            )


def _run(
    subject: Subject,
    trace: Trace,
    recorder: torch_internals.Recorder,
    slots: Mapping[str, Slot],
    state: Mapping[str, torch.Tensor],
    inputs: Sequence[torch.Tensor],
    pinned: Sequence[str],
) -> list[torch.Tensor]:
    model = subject.model
    for name, slot in slots.items():
        slot.put(state[name])
    parameters = {name: slot.tensor for name, slot in slots.items() if slot.kind == PARAMETER}
    real = [*parameters.items(), *subject.former_parameters.items()]
    stand_ins = {id(tensor): state[name] for name, tensor in real if name in state}
    tracer = Tracer(recorder, stand_ins, pinned, mixes=subject.mixes)
    backup, random_before = Backup(model), frozen.global_random_state()

    with tracer.watching(model):
        arguments = trace.form.fill(inputs)
        if trace.purpose is Purpose.PREDICT:
            results = _output_tensors(call_model(model, arguments), trace)
        else:
            results = [compute_loss(model, arguments, subject.loss_fn)]

    for name in frozen.changed(random_before, frozen.global_random_state()):
        raise ShardwrightError(
            f"the model's forward draws from {name}, and capture would freeze those numbers. "
            "Draw them with torch.rand, or pass them in the batch."
        )
    held = {name: state[slot.name] for slot in slots.values() for name in slot.names}
    for slot in tensor_slots(model).values():
        for name in slot.names:
            if held.get(name) is not slot.tensor:
                if slot.kind == PARAMETER:
                    raise _frozen_state(name)
                trace.assigned.append(name)
                results.append(slot.tensor)
    tables = {
        id(table)
        for part in model.modules()
        for table in torch_internals.tensor_tables(part).values()
    }
    updates = (
        update
        for update in backup.updates()
        if id(update.container) not in tables or not isinstance(update.value, torch.Tensor)
    )
    trace.updates = list(_replayable(updates, state.values()))
    trace.calls, trace.spans = tracer.calls, tracer.spans
    trace.variables = _outside_variables(subject, tracer)
    return results


def _output_tensors(output: Any, trace: Trace) -> list[torch.Tensor]:
    leaves, structure = torch_internals.flatten(output)
    trace.output_structure = structure, [isinstance(leaf, torch.Tensor) for leaf in leaves]
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _replayable(updates: Iterable[Update], state: Iterable[torch.Tensor]) -> Iterator[Update]:
    """The updates that each step can make again. Those that only list the model's own tensors,
    as recurrent layers do, need not be."""
    own = set(map(id, state))
    for update in updates:
        leaves = torch_internals.flatten(update.value)[0]
        if all(isinstance(leaf, weakref.ref) or id(leaf) in own for leaf in leaves) and leaves:
            continue
        if any(isinstance(leaf, torch.Tensor) for leaf in leaves):
            raise _frozen_state(update.name)
        if isinstance(update.value, torch.SymInt):
            update = update._replace(value=int(update.value))
        yield update


def _frozen_state(name: str) -> ShardwrightError:
    return ShardwrightError(
        f"the model's forward changes '{name}', which capture would freeze. Keep such state in "
        "a buffer, and draw random numbers with torch.rand."
    )


def _outside_variables(subject: Subject, tracer: Tracer) -> list[tuple[Mapping[str, Any], str]]:
    """Globals and class attributes that forward names, functions it holds, and `loss_fn`."""
    names = {name for code in tracer.globals for name in code.co_names}
    variables: list[tuple[Mapping[str, Any], str]] = [
        (table, name)
        for code, table in tracer.globals.items()
        for name in code.co_names
        if name in table
    ]
    modules = list(subject.model.modules())
    classes = {base: None for module in modules for base in type(module).__mro__}
    for table in (vars(base) for base in classes if not base.__module__.startswith("torch.")):
        variables += [(table, key) for key in table if key in names or key == "forward"]
    for own in map(vars, modules):
        variables += [(own, key) for key, value in own.items() if hasattr(type(value), "__code__")]
    loss_fn = subject.loss_fn
    held = [vars(part) for part in loss_fn.modules()] if isinstance(loss_fn, nn.Module) else loss_fn
    return [*variables, ({"loss_fn": held}, "loss_fn")]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Export logs tracebacks for errors that we go on to explain."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"torch\.(_?export|fx|_subclasses)")
        yield
