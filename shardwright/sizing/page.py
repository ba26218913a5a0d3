"""Renders the answer of `size` as one HTML page, with a chart of days against cost."""

import math
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2

from planner.files import write_atomically
from planner.plan.words import count_text, printable
from shardwright.sizing.answer import SizeAnswer, SizedCluster
from shardwright.sizing.views import cluster_rows, notes, outcome_text, question_text

_HUES = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"  # Okabe and Ito's
_MOST_TICKS = 5
_HEADROOM = 1.08


class ChartAxis(NamedTuple):
    """It starts at 0, and ends at its last tick."""

    title: str
    ticks: list[float]

    @staticmethod
    def over(title: str, values: Sequence[float]) -> "ChartAxis":
        most = _HEADROOM * max(values)
        unit = 10 ** math.floor(math.log10(most / _MOST_TICKS))
        step = next(n * unit for n in (1, 2, 5, 10) if n * unit * _MOST_TICKS >= most)
        return ChartAxis(title, [at * step for at in range(math.ceil(most / step) + 1)])

    def percent(self, value: float) -> float:
        return round(100 * value / self.ticks[-1], 2)


class ChartPoint(NamedTuple):
    sized: SizedCluster
    x: float
    y: float
    is_best: bool
    hue: str


def write_page(answer: SizeAnswer, path: Path) -> None:
    write_atomically(_page(answer), path, "report")


def _page(answer: SizeAnswer) -> str:
    question, best = answer.question, answer.best
    (x_title, x_of), (y_title, y_of) = _quantities(answer)
    hues = {gpu: _HUES[at % len(_HUES)] for at, gpu in enumerate(question.gpus)}
    points = [
        ChartPoint(each, x_of(each) or 0.0, y_of(each) or 0.0, each in best, hues[each.gpu])
        for each in (*best, *answer.others)  # so that no label hides a point
    ]
    ends = [each.days_range[1] for each in best if each.days_range]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"count_text": count_text, "outcome": outcome_text}
    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    style = resources.files("shardwright.report") / "assets" / "base.css"
    return environment.from_string(template).render(
        style=style.read_text(encoding="utf-8"),
        model=printable(best[0].model),
        question=question_text(question),
        deadline=question.days,
        first=best[0],
        hues={gpu: hue for gpu, hue in hues.items() if any(x.gpu == gpu for x in answer.tried)},
        points=points,
        across=ChartAxis.over(x_title, [question.days or 0.0, *ends, *(x.x for x in points)]),
        up=ChartAxis.over(y_title, [point.y for point in points]),
        tables={
            "Best first": cluster_rows(answer, best),
            "Also tried": cluster_rows(answer, answer.others),
        },
        notes=list(notes(answer)),
    )


def _quantities(answer: SizeAnswer) -> list[tuple[str, Callable[[SizedCluster], float | None]]]:
    """Days and cost. Where a price is missing, GPU-hours; without tokens, speed and GPUs."""
    if not answer.question.tokens:
        unit = "Tokens/s" if answer.tried[0].tokens_per_s else "Samples/s"
        return [(unit, lambda x: x.speed), ("GPUs", lambda x: x.cluster.devices)]
    if all(each.cost for each in answer.tried):
        return [("Days", lambda x: x.days), ("Cost", lambda x: x.cost)]
    return [("Days", lambda x: x.days), ("GPU-hours", lambda x: x.gpu_hours)]
