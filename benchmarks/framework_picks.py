"""Compare the degrees that `plan --for megatron` picks with runs that others measured.

    python -m benchmarks.framework_picks FILE.csv [--as-run]

FILE has Llama training runs, as docs/accuracy.md describes. Runs of one model, batch and cluster
are a group. With --as-run, the search keeps to their 1F1B and their activation checkpointing.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.accuracy_models import LLAMA
from benchmarks.accuracy_steps import Run
from benchmarks.accuracy_tables import grouped
from benchmarks.measured import expressed, read_rows
from costmodel.errors import ShardwrightError, first_line
from costmodel.presets import PRESETS
from planner.options import ONE_F_ONE_B
from shardwright.commands.request import Request
from shardwright.frameworks.command import plan_for

Triple = tuple[int, int, int]  # data-parallel ranks, tp and pp


def measured_degrees(run: Run) -> Triple:
    data, fsdp, tensor = run.degrees
    return data * fsdp, tensor, run.stages


def picked_degrees(run: Run, as_run: bool) -> tuple[Triple, int]:
    """For the job of this run. The second figure is cp, which no measured run has."""
    sizes = run.sizes
    config = {
        "model_type": "llama",
        "num_hidden_layers": sizes.layers,
        "hidden_size": sizes.hidden,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "intermediate_size": sizes.ffn,
        "vocab_size": sizes.vocab,
        "max_position_embeddings": sizes.seq_len,
        "tie_word_embeddings": sizes.is_tied,
    }
    fixed = {"schedule": ONE_F_ONE_B, "recompute": run.recompute} if as_run else {}
    options = {"cluster": run.preset_cluster(PRESETS), **fixed}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        batch = {"batch": run.global_batch, "seq": sizes.seq_len}
        found = plan_for("megatron", Request(f"hf:{folder}", batch, options)).summary()
    degrees = found["parallelism"]
    return (degrees["dp"] * degrees["fsdp"], degrees["tp"], degrees["pp"]), degrees["cp"]


def compare(runs: Sequence[Run], as_run: bool) -> float | None:
    """Prints a group's row. Returns how much slower the pick's best run was, if it ran."""
    by_degrees = grouped(runs, measured_degrees)
    times_s = {key: min(run.measured_s for run in own) for key, own in by_degrees.items()}
    ranked, slower = sorted(times_s, key=times_s.__getitem__), None
    try:
        pick, cp = picked_degrees(runs[0], as_run)
        cells = [", ".join(map(str, pick)) + f", cp {cp}" * (cp > 1), "not run", ""]
        if pick in times_s:
            slower = times_s[pick] / times_s[ranked[0]] - 1
            cells[1:] = f"{ranked.index(pick) + 1}", f"{slower:.0%}"
    except ShardwrightError as error:
        cells = [first_line(error), "", ""]
    fastest = ", ".join(map(str, ranked[0]))
    row = runs[0].model, runs[0].gpus, len(ranked), fastest, *cells
    print(f"| {' | '.join(map(str, row))} |", flush=True)
    return slower


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--as-run", action="store_true")
    given = parser.parse_args(arguments)
    try:
        every = expressed(read_rows(given.file), Run.of)[0].values()
    except ShardwrightError as error:
        print(f"error: {given.file}: {error}", file=sys.stderr)
        return 2
    runs = [run for run in every if run.sizes.architecture == LLAMA]
    groups = grouped(runs, lambda run: (run.sizes, run.global_batch, run.gpu, run.gpus))
    print("| Model | GPUs | Degrees run | Fastest dp, tp, pp | Our pick | Its rank | Slower by |")
    print("|---|---|---|---|---|---|---|")
    slower = [x for own in groups.values() if (x := compare(own, given.as_run)) is not None]
    print(f"\nThe pick was run in {len(slower)} of {len(groups)} groups.")
    if slower:
        print(f"There it was slower than the fastest by a median of {median(slower):.1%}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
