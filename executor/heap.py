"""Keeps the memory that a CPU rank frees for its next step, as torch's allocator does on a GPU."""

import contextlib
import ctypes
import functools
import os

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the names of glibc's settings
_KEPT_BYTES = 2**30
_LARGEST_BYTES = 32 * 2**20  # the most that glibc allows, and what it works up to by itself


@functools.cache
def keep_freed_memory() -> None:
    """Otherwise each step faults its buckets and activations in afresh. A user's settings stay."""
    if not any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ):
        with contextlib.suppress(AttributeError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_MMAP_THRESHOLD, _LARGEST_BYTES)
            mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)


def return_freed_memory() -> None:
    """Small blocks settle where large ones were freed, so the heap would grow by each large one."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
