"""The graphs of one model: one for each batch shape, mask pattern and Python state that it meets.

Export is slow, so it runs once with fixed sizes and, when they first change, once with symbolic
ones. It runs again only when something that it froze has changed.
"""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from costmodel.errors import ShardwrightError
from costmodel.layout import Shape
from planner.capture import frozen
from planner.capture.batch import Batch
from planner.capture.export import Purpose, Subject, Trace, export, refuse_what_capture_drops
from planner.capture.sizes import Sized, Sizes
from planner.capture.slots import Slot, tensor_slots
from planner.capture.updates import Update
from planner.capture.watch import Watch

_MOST_TRACES = 16
_MOST_SYMBOLIC_TRACES = 3  # a model that pins its sizes anyway is exported faster without symbols
_CHANGES_BEFORE_WARNING = 3
_NO_MODULES = torch.nn.Module()


class _Entry:
    """A trace, and the state that it was made in."""

    def __init__(self, trace: Trace, attributes: frozen.Snapshot) -> None:
        self.trace, self.attributes = trace, attributes
        self._watch = Watch()  # of the variables, when they were last as in the trace
        self.variables = frozen.outside_snapshot(trace.variables, self._watch)
        self.unread = trace.unread_buffers()
        self.sized = Sizes(trace).at

    def changes(
        self, subject: Subject, slots: dict[str, Slot], attributes: frozen.Snapshot
    ) -> list[str]:
        if attributes is not self.attributes:
            if attributes != self.attributes:
                return frozen.changed(self.attributes, attributes)
            self.attributes = attributes
        known = self.trace.tensors
        tensors = [
            name
            for name in slots.keys() | known.keys()
            if name not in slots
            or name not in known
            or (name not in self.unread and known[name][1] != subject.describe(slots[name]))
        ]
        if tensors or self._watch.is_unchanged():
            return tensors
        watch = Watch()
        now = frozen.outside_snapshot(self.trace.variables, watch)
        if now == self.variables:
            self._watch = watch
        return frozen.changed(self.variables, now)


class Variants:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._entries: list[_Entry] = []  # the latest first
        self._changes = 0
        self._watch = Watch()
        self._slots: dict[str, Slot] = {}
        self._attributes: frozen.Snapshot = {}

    def slots(self) -> dict[str, Slot]:
        """The model's tensors now. The model is walked only if something in it has changed."""
        if self._watch.is_unchanged():
            refuse_what_capture_drops(_NO_MODULES, self._slots)
        else:
            model, watch = self.subject.model, Watch()
            slots = tensor_slots(model)
            refuse_what_capture_drops(model, slots)
            self._attributes = frozen.model_snapshot(model, watch)
            self._slots, self._watch = slots, watch
        return self._slots

    def at(
        self, batch: Batch, shapes: tuple[Shape, ...], purpose: Purpose, pinned: Sequence[str] = ()
    ) -> Sized:
        slots, attributes = self.slots(), self._attributes
        other_sizes = 0
        changed: list[str] = []
        for entry in self._entries:
            if (entry.trace.purpose, entry.trace.form) == (purpose, batch.form):
                if changes := entry.changes(self.subject, slots, attributes):
                    changed = changed or changes
                elif sized := entry.sized(shapes):
                    return sized
                else:
                    other_sizes += 1
        if changed and not other_sizes:
            self._note_change(changed[0])

        symbolic = 0 < other_sizes <= _MOST_SYMBOLIC_TRACES
        try:
            sized = self._capture(batch, shapes, purpose, pinned, attributes, symbolic=symbolic)
        except Exception:
            if not symbolic:
                raise
            sized = None  # some code works only on plain sizes
        sized = sized or self._capture(batch, shapes, purpose, pinned, attributes, symbolic=False)
        assert sized is not None
        return sized

    def updated_state(self) -> dict[str, Any]:
        """Copies of the Python state that forward writes, under keys that any process shares."""
        return {
            name: copy.deepcopy(x.container if x.key is ... else x.container[x.key])
            for name, x in self._updates().items()
            if (x.key is ... or x.key in x.container) and "_hooks" not in name
        }

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Puts back what `updated_state` gave, or raises before it changes anything."""
        updates = self._updates()
        for name in state.keys() - updates.keys():
            raise ShardwrightError(
                f"the checkpoint holds '{name}', which this model lacks. Build the model as the "
                "run that saved it did."
            )
        for name, value in state.items():
            updates[name]._replace(value=copy.deepcopy(value)).apply()

    def _updates(self) -> dict[str, Update]:
        return {x.name: x for entry in self._entries for x in entry.trace.updates}

    def _capture(
        self,
        batch: Batch,
        shapes: tuple[Shape, ...],
        purpose: Purpose,
        pinned: Sequence[str],
        attributes: frozen.Snapshot,
        *,
        symbolic: bool,
    ) -> Sized | None:
        trace = export(self.subject, batch, shapes, purpose, pinned=pinned, symbolic=symbolic)
        entry = _Entry(trace, attributes)
        sized = entry.sized(shapes)
        self._entries = [entry, *self._entries[: _MOST_TRACES - 1]]
        return sized

    def _note_change(self, name: str) -> None:
        self._changes += 1
        if self._changes == _CHANGES_BEFORE_WARNING:
            warnings.warn(
                f"'{name}' keeps changing, and each change captures the model again, which is "
                "slow. Keep it in a buffer, or pass it in the batch as a tensor.",
                stacklevel=2,
            )
