"""An optimizer's parameter groups in a checkpoint, where each stage has had only a part of each."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

Group = dict[str, Any]  # its "params" are names

# They stay as the loading optimizer has them. How it computes depends on the hardware at hand.
OWN_SETTINGS = ("fused", "foreach", "capturable", "param_names")


def joined(by_stage: Sequence[list[Group]], order: Sequence[str]) -> list[Group]:
    """The groups that one optimizer of all the stages' parameters would have.

    Where stages don't have the same list of settings, each keeps its own groups.
    """
    if len({repr(list(map(_settings, groups))) for groups in by_stage}) > 1:
        return [group for groups in by_stage for group in groups]
    found = []
    for parts in zip(*by_stage, strict=True):
        names = {name for part in parts for name in part["params"]}
        found.append({**parts[0], "params": [name for name in order if name in names]})
    return found


def counterparts(
    groups: Sequence[list[str]], saved: Sequence[Group], here: Collection[str]
) -> tuple[list[Group], list[str]]:
    """Each group's saved settings; or else the parameters that were grouped otherwise.

    Only those `here` count. Saved groups with equal settings may now be one.
    """
    found = []
    for position, group in enumerate(groups):
        names = {name for name in group if name in here}
        matches = [x for x in saved if not names.isdisjoint(x["params"])]
        alike = [x for x in matches if _settings(x) == _settings(matches[0])]
        if odd := names ^ {name for x in alike for name in x["params"] if name in here}:
            return [], sorted(odd)
        found.append(alike[0] if alike else saved[position] if len(saved) == len(groups) else {})
    return found, []


def _settings(group: Mapping[str, Any]) -> list[tuple[str, str]]:
    return sorted(
        (key, repr(x)) for key, x in group.items() if key not in ("params", *OWN_SETTINGS)
    )
