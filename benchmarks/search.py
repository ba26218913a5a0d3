"""Times the whole `plan` command beside each model's floor, and how the search's time grows."""

import argparse
import itertools
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.search_cases import LLAMA_8B, MODELS, Command, Growth, Model, growths
from benchmarks.search_process import Measured, ProcessFailed, measure
from costmodel.units import format_seconds

GIB = 2**30
MOST_BYTES = 2 * GIB
TIE = 0.01  # within which the simplest plan wins
MOST_GAP, MOST_PIPELINE_GAP, MOST_SMALL_GAP = 0.03, 0.10, 0.02
PARTS = ("models", "layers", "devices", "unrepeated")
MET, MISSED = "met", "MISSED"

_TIMES = ["Model", "Cluster", "Batch", "Floor", "Command", "CPU", "Start-up", "Capture", "Search"]
_TIMES += ["Save and exit", "Floors", "Peak (at most 2 GiB)"]
_PLANS = ["Model", "Mesh", "Micro-batches", "Step", "Bound", "Gap", "Shown gap grew (never)"]
_PLANS += ["Best style that fits", "Its step", "Plan / style (at most 1.01)"]
_GROWTHS = ("Ten times larger", "Search before", "Search after", "At most", "Ratio")

Row = Sequence[object]


def main(arguments: Sequence[str] | None = None) -> int:
    names = [model.name for model in MODELS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("configs", type=Path, help="holds llama-3-8b/config.json, and so on")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all, or just --models")
    parser.add_argument("--models", nargs="+", choices=names, help="default: all")
    parser.add_argument("--runs", type=int, default=1, help="the median is judged; default 1")
    given = parser.parse_args(arguments)
    if given.runs < 1:
        parser.error("--runs must be at least 1")
    parts = given.parts or (PARTS[:1] if given.models else PARTS)
    models = [x for x in MODELS if "models" in parts and x.name in (given.models or names)]
    needed = [x for x in models if not x.config] + [LLAMA_8B] * bool(
        {"layers", "devices"} & {*parts}
    )
    for path in (given.configs / model.name / "config.json" for model in needed):
        if not path.is_file():
            parser.error(f"there is no {path}. Add it, or choose other --parts or --models.")

    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(given.configs, Path(scratch), given.runs)
        rows = [bench.model_rows(model) for model in models]
        text = _table("Measured on the whole command", _TIMES, (times for times, _ in rows))
        text += _table("Predicted for its plan", _PLANS, (plan for _, plan in rows))
        print(text, end="", flush=True)
        chosen = (growth for growth in growths(given.configs) if growth.part in parts)
        more = _table("Measured as `search_s`", _GROWTHS, map(bench.growth_row, chosen))
    print(f"{more}All in bf16, in fresh processes on {os.cpu_count()} cores; runs: {given.runs}.")
    return int(MISSED in text + more)


class Bench:
    def __init__(self, configs: Path, scratch: Path, runs: int) -> None:
        self._configs, self._scratch, self._runs = configs, scratch, runs

    def model_rows(self, model: Model) -> tuple[Row, Row]:
        folder = model.folder(self._configs, self._scratch)
        try:
            pairs = self._alternate(
                model.name, model.floor(folder), self._saving(model.plan(folder))
            )
        except ProcessFailed as error:
            return (model.name, f"{MISSED}: {error}"), (model.name, MISSED)
        floor, run = (_median(runs, lambda x: x.wall_s) for runs in pairs)
        return _times(model, floor, run), _quality(model, run)

    def growth_row(self, growth: Growth) -> Row:
        try:
            pairs = self._alternate(growth.name, *map(self._saving, (growth.small, growth.large)))
        except ProcessFailed as error:
            return growth.name, f"{MISSED}: {error}"
        small_s, large_s = (_search_s(_median(runs, _search_s)) for runs in pairs)
        ratio = _judged(f"{large_s / small_s:.2f}", large_s / small_s <= growth.most_ratio)
        return growth.name, f"{small_s:.2f} s", f"{large_s:.2f} s", growth.most_ratio, ratio

    def _saving(self, command: Command) -> Command:
        return *command, "--json", "-o", str(self._scratch / "plan.json")

    def _alternate(self, name: str, *commands: Command) -> list[tuple[Measured, ...]]:
        """Each command's runs. They take turns, so that a busy spell slows both."""
        print(f"Running {name}", file=sys.stderr, flush=True)
        return list(zip(*(list(map(measure, commands)) for _ in range(self._runs)), strict=True))


def _search_s(run: Measured) -> float:
    return float(json.loads(run.output)["search_s"])


def _median(runs: Sequence[Measured], key: Callable[[Measured], float]) -> Measured:
    return sorted(runs, key=key)[len(runs) // 2]


def _times(model: Model, floor: Measured, run: Measured) -> Row:
    summary = json.loads(run.output)
    # The command says this once it has imported everything and built the model.
    startup_s = next((at_s for at_s, line in run.messages if "Planning for" in line), 0.0)
    phases_s = [startup_s, summary["capture_s"], summary["search_s"]]
    times_s = floor.wall_s, run.wall_s, run.cpu_s, *phases_s, run.wall_s - sum(phases_s)
    floors, peak = f"{run.wall_s / floor.wall_s:.2f}", f"{run.peak_bytes / GIB:.2f} GiB"
    if model.config is None:  # these two targets are for the large models
        is_fast = run.wall_s <= model.most_floors * floor.wall_s
        floors = _judged(f"{floors} (at most {model.most_floors:g})", is_fast)
        peak = _judged(peak, run.peak_bytes <= MOST_BYTES)
    batch = f"{model.batch} × {model.seq}" if model.seq else model.batch
    return model.name, model.cluster, batch, *(f"{x:.1f} s" for x in times_s), floors, peak


def _quality(model: Model, run: Measured) -> Row:
    summary = json.loads(run.output)
    step_s, bound_s = summary["step_time_s"], summary["lower_bound_s"]
    gap = step_s / bound_s - 1 if bound_s else float("inf")
    fitting = {style: x["step_time_s"] for style, x in summary["baselines"].items() if x["fits"]}
    against: Row = "none", "", MET
    if fitting:
        style, style_s = min(fitting.items(), key=lambda item: item[1])
        ratio = _judged(f"{step_s / style_s:.3f}", step_s <= (1 + TIE) * style_s)
        against = style, format_seconds(style_s), ratio
    mesh, most = "x".join(map(str, summary["mesh"])), MOST_GAP
    if summary["stages"] > 1:
        mesh, most = f"{summary['stages']} stages of {mesh}", MOST_PIPELINE_GAP
    most = MOST_SMALL_GAP if model.config else most
    rises = _rises(run)
    gaps = _judged(f"{gap:.2%} (at most {most:.0%})", gap <= most), _judged(str(rises), not rises)
    times = format_seconds(step_s), format_seconds(bound_s)
    return model.name, mesh, summary["micro_batches"], *times, *gaps, *against


def _rises(run: Measured) -> int:
    """How often a progress line showed a larger gap than the one before."""
    found = (re.search(r"optimality gap <?([\d,.]+)%", line) for _, line in run.messages)
    gaps = [float(match[1].replace(",", "")) for match in found if match]
    return sum(later > earlier for earlier, later in itertools.pairwise(gaps))


def _judged(figure: str, is_met: bool) -> str:
    return f"{figure}, {MET if is_met else MISSED}"


def _table(title: str, header: Row, rows: Iterable[Row]) -> str:
    body = list(rows)
    lines = (f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *body))
    return f"{title}:\n\n{''.join(lines)}\n" if body else ""


if __name__ == "__main__":
    sys.exit(main())
