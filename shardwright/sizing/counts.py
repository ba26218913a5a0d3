"""Which GPU counts `size` tries, and in which order. Each try is a whole search, so they are few.

Speed doesn't grow steadily with the count: one that the batch doesn't divide among needs a pipeline
or tensor parallelism that it would not have chosen. An *even* count is a power of two, or divides
the batch. The one assumption is that where an even count falls short, all smaller counts do.
"""

from collections.abc import Mapping, Sequence

MOST_GPUS = 2**15
_ODD_FACTORS = (1, 3, 5, 7)  # of the node counts, which so grow by a quarter at most
_LONGEST_STEP = 4  # times the count before
_LEAST_GAIN = 1.2  # from twice the GPUs, below which still more are not tried

Speeds = Mapping[int, float]  # by the counts that were tried; 0 where no plan fits


def gpu_counts(per_node: int, samples: int) -> list[int]:
    """Powers of two within a node, and then whole nodes."""
    powers = [2**exponent for exponent in range(MOST_GPUS.bit_length())]
    nodes = {odd * power for odd in _ODD_FACTORS for power in powers}
    nodes |= {n for n in range(1, MOST_GPUS // per_node + 1) if samples % (n * per_node) == 0}
    counts = {n for n in powers if n < per_node} | {n * per_node for n in nodes}
    return sorted(n for n in counts if n <= MOST_GPUS)


def next_count(
    counts: Sequence[int], samples: int, speeds: Speeds, needed: float, most_each: float
) -> int | None:
    """The count to search next for the smallest that reaches `needed`; None when that is settled.

    One GPU reaches `most_each` at best. With `needed` 0, any plan that fits will do.
    """
    counts = [n for n in counts if n * most_each >= needed]
    even = [n for n in counts if n.bit_count() == 1 or samples % n == 0] or counts
    each = max((speed / n for n, speed in speeds.items()), default=0.0) or most_each
    enough = min((n for n, speed in speeds.items() if speed and speed >= needed), default=None)
    if enough is None:
        top = max(speeds, default=0)
        halved = max((speed for n, speed in speeds.items() if 2 * n <= top), default=0.0)
        if top in even and 0 < speeds[top] < _LEAST_GAIN * halved:
            return None
        # An even count tells most about the others. Only the first miss is followed by any count.
        is_near = len(speeds) == 1 and all(speeds.values())
        larger = [n for n in (counts if is_near else even) if n > top]
        larger = [n for n in larger if n <= _LONGEST_STEP * top] or larger[:1]
        return next((n for n in larger if n * each >= needed), max(larger, default=None))
    short = max((n for n in even if n < enough and n in speeds), default=0)
    between = [n for n in counts if short < n < enough]
    likely = [n for n in between if n * each >= needed]
    last_even = [n for n in between if n in even][-1:]
    return next((n for n in (*likely, *between[-1:], *last_even) if n not in speeds), None)
