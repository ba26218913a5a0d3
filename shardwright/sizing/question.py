"""Reads and checks the flags of `size`. It imports no torch, so a mistake fails at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from costmodel.errors import ShardwrightError
from costmodel.presets import find_preset
from costmodel.units import parse_count

DEFAULT_GPU = "H100"
DAY_S, HOUR_S = 86_400, 3_600


@dataclass(frozen=True)
class SizeQuestion:
    gpus: tuple[str, ...]  # presets, by their own names
    tokens: float | None = None
    days: float | None = None
    prices: Mapping[str, float] | None = None  # of one GPU-hour

    @property
    def needed_tokens_per_s(self) -> float:
        """0 without a deadline."""
        return self.tokens / (self.days * DAY_S) if self.tokens and self.days else 0.0


def read_question(
    gpus: str | None, tokens: str | None, days: float | None, prices: Sequence[str]
) -> SizeQuestion:
    by_gpu: dict[str, float] = {}
    for name, price in map(_price, prices):
        if by_gpu.setdefault(name, price) != price:
            raise ShardwrightError(f"--price gives {name} two prices. Keep one.")
    named = [_gpu("--gpus", x) for x in gpus.split(",")] if gpus is not None else by_gpu
    names = tuple(dict.fromkeys(named)) or (DEFAULT_GPU,)
    if extra := [name for name in by_gpu if name not in names]:
        raise ShardwrightError(f"--price names {extra[0]}, and --gpus doesn't. Add it there.")
    if days is not None and not 0 < days < math.inf:
        raise ShardwrightError(f"--days is {days:g}. Give a number above 0.")
    if days and tokens is None:
        raise ShardwrightError("--days needs the amount to train on. Add it, as in --tokens 1T.")
    count = None if tokens is None else parse_count(tokens, "--tokens")
    return SizeQuestion(names, count, days, by_gpu or None)


def _gpu(flag: str, name: str) -> str:
    try:
        device = find_preset(name).device
    except ShardwrightError as error:
        raise ShardwrightError(f"{flag} takes only presets: {error}") from None
    if device.kind != "cuda":
        raise ShardwrightError(f"{flag}: {device.name} is no GPU. Name one, such as {DEFAULT_GPU}.")
    return device.name


def _price(text: str) -> tuple[str, float]:
    name, _, amount = text.partition("=")
    try:
        price = float(amount)
    except ValueError:
        price = math.nan
    if not 0 < price < math.inf:
        raise ShardwrightError(
            f"--price {text!r} needs a GPU, = and the price of one GPU-hour, as in H100=2.5."
        )
    return _gpu("--price", name), price
