"""Finds draws from Python's and numpy's generators, whose numbers a capture would freeze."""

import random
from collections.abc import Hashable
from typing import Any

import numpy as np

from costmodel.errors import ShardwrightError

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Draws:
    def __init__(self) -> None:
        self._states = [("Python's random", random, _state(random))]
        self._states += [("numpy.random", np.random, _state(np.random))]

    def notice(self, name: str, value: Any) -> bool:
        """For a walk to call with each object. It tells whether to go into it."""
        is_generator = issubclass(type(value), _GENERATORS)
        if is_generator and not isinstance(value, random.SystemRandom):
            self._states.append((f"'{name}'", value, _state(value)))
        return not is_generator

    def refuse(self) -> None:
        for name, generator, before in self._states:
            if _state(generator) != before:
                raise ShardwrightError(
                    f"the model's forward draws from {name}, and capture would freeze those "
                    "numbers. Draw them with torch.rand, or pass them in the batch."
                )


def _state(generator: Any) -> Hashable:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if generator is random or isinstance(generator, random.Random):
        return hash(generator.getstate())
    _, key, *rest = generator.get_state()
    return hash(key.tobytes()), *rest
