"""The preset for a GPU, from the name that its driver gives it. Needs no torch."""

import re
import warnings

from costmodel.presets import GIB, PRESETS, Preset

# Boards that share a preset's name, but not its rates or its links.
_OTHER_BOARDS = {"PCIE", "NVL", "LAPTOP", "MIG"}
# For where only the name is known: the letter of a data-centre GPU's generation.
_GENERATIONS = {"V": (7, 0), "A": (8, 0), "H": (9, 0), "B": (10, 0)}


def gpu_preset(
    name: str, memory_bytes: int | None, capability: tuple[int, int] | None = None
) -> Preset:
    """A GPU that has none gets the nearest, with a warning."""
    words = set(re.split(r"[\s-]+", name.upper().replace("RTX ", "RTX")))
    named = min(words & PRESETS.keys(), default=None)
    chosen = named or _nearest(words, capability or _capability(name))
    if chosen == "A100":
        chosen = "A100-40GB" if memory_bytes and memory_bytes < 60 * GIB else "A100-80GB"
    size_bytes = memory_bytes or PRESETS[chosen].device.memory_bytes
    if named and not words & _OTHER_BOARDS:
        return PRESETS[chosen].with_device(chosen, size_bytes)
    taken = "speed and links" if memory_bytes else "memory, speed and links"
    warnings.warn(
        f"There is no preset for {name}, so its {taken} are taken to be those of {chosen}. For a "
        "better plan, use a cluster file from `shardwright calibrate` on it, or give its figures.",
        stacklevel=4,
    )
    return PRESETS[chosen].with_device(name, size_bytes)


def _capability(name: str) -> tuple[int, int]:
    found = re.search(r"(?<!RTX )\bG?([VAHB])[1-9]00\b", name)
    return _GENERATIONS[found[1]] if found else (0, 0)


def _nearest(words: set[str], capability: tuple[int, int]) -> str:
    """A data-centre GPU is priced as its generation's; all others as a card on PCIe."""
    if capability[0] == 10:
        return "B200"
    if capability[0] == 9:
        return "H100"
    if capability in ((7, 0), (8, 0)):
        return "A100"
    return "RTX4090" if "GEFORCE" in words else "L40S"
