"""The words and the table of `size`, which the terminal and the page share."""

from collections.abc import Callable, Iterator, Sequence

from planner.plan.words import Row, count_text, percent, printable, rate_text, table
from shardwright.sizing.answer import SizeAnswer, SizedCluster
from shardwright.sizing.question import SizeQuestion

_LEAST_SAVING = 0.03  # for which a larger cluster is pointed out


def days_text(days: float) -> str:
    return f"{rate_text(days)} day{'s' * (rate_text(days) != '1')}"


def question_text(question: SizeQuestion) -> str:
    if question.tokens and question.days:
        goal = f"trains on {count_text(question.tokens)} tokens in {days_text(question.days)}"
    else:
        goal = "fits" + (f", for {count_text(question.tokens)} tokens" if question.tokens else "")
    return f"The smallest cluster{' of each GPU' * (len(question.gpus) > 1)} that {goal}"


def outcome_text(sized: SizedCluster) -> str:
    """One search's result, as a line of progress."""
    unit = "tokens/s" if sized.tokens_per_s else "samples/s"
    days = f", {days_text(sized.days)}" if sized.days else ""
    return f"predicted {rate_text(sized.speed)} {unit}{days}{', too slow' * (not sized.is_in_time)}"


def too_slow_text(tried: Sequence[SizedCluster], question: SizeQuestion) -> str:
    fastest, most = max(tried, key=lambda x: x.speed), max(x.cluster.devices for x in tried)
    assert question.days and fastest.days
    return (
        f"no cluster was found that finishes in {days_text(question.days)} at this batch size. "
        f"Of those tried, up to {most:,} GPUs, the fastest is {fastest.cluster.name}, with a "
        f"predicted {days_text(fastest.days)}. Use a larger batch, which more GPUs can share; or "
        "more --days; or a faster GPU."
    )


def cluster_rows(answer: SizeAnswer, clusters: Sequence[SizedCluster]) -> list[Row]:
    """A heading, and a row for each cluster. Only what was asked has a column."""
    question, unit = answer.question, "tokens" if answer.tried[0].tokens_per_s else "samples"
    columns: dict[str, Callable[[SizedCluster], str]] = {
        "cluster": lambda x: x.cluster.name,
        "GPUs": lambda x: f"{x.cluster.devices:,}",
        f"{unit}/s": lambda x: rate_text(x.speed),
        "MFU": lambda x: percent(x.mfu or 0.0),
    }
    if question.tokens:
        columns["days"] = lambda x: rate_text(x.days or 0.0)
        columns["range"] = lambda x: "–".join(map(rate_text, x.days_range or ()))
        columns["GPU-hours"] = lambda x: rate_text(x.gpu_hours or 0.0)
    if question.tokens and question.prices:
        columns["cost"] = lambda x: rate_text(x.cost) if x.cost else "no price"
    elif question.prices:
        columns["an hour"] = lambda x: rate_text(x.price * x.cluster.devices) if x.price else "none"
    columns["parallelism"] = lambda x: printable(x.parallelism)
    return [tuple(columns), *([cell(each) for cell in columns.values()] for each in clusters)]


def alerts(answer: SizeAnswer) -> Iterator[str]:
    """What the rows don't show: GPU types with no cluster, and larger clusters that cost less."""
    yield from answer.failures
    for best in answer.best:
        others = [x for x in answer.others if x.gpu == best.gpu and x.is_in_time and x.gpu_hours]
        larger = min(others, key=lambda each: each.rank, default=best)
        if (saving := 1 - (larger.gpu_hours or 1) / (best.gpu_hours or 1)) > _LEAST_SAVING:
            yield (
                f"{larger.cluster.name} is larger than {best.cluster.name}, and takes "
                f"{percent(saving)} fewer GPU-hours."
            )


def notes(answer: SizeAnswer) -> Iterator[str]:
    yield from alerts(answer)
    if answer.question.tokens:
        yield (
            "Days count only training steps, with no checkpoints, evaluation or restarts. Nine "
            "runs in ten are expected within the range."
        )


def size_text(answer: SizeAnswer) -> str:
    heading, *rows = cluster_rows(answer, [*answer.best, *answer.others])
    rows[len(answer.best) : len(answer.best)] = [("",), ("Also tried",)] * bool(answer.others)
    lines = [
        answer.best[0].model,
        f"{question_text(answer.question)}, as predicted",
        "",
        *table([heading, *rows]),
        *[""] * any(notes(answer)),
        *(f"Note: {line}" for note in notes(answer) for line in [" ".join(note.splitlines())]),
    ]
    return "\n".join(map(printable, lines))
