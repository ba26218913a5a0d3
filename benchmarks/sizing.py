"""Times `shardwright size` against one `plan`, and checks each of its rows with `plan`."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.search_process import ProcessFailed, measure
from costmodel.cluster_file import load_cluster
from shardwright.sizing.counts import gpu_counts
from shardwright.sizing.question import DAY_S

TOKENS, DAYS, GPUS = 1e12, 30, "H100,A100-80GB,B200"
BATCH, SEQ, PER_NODE = 512, 8192, 8
MOST_PLANS = 5


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizing", description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with Llama-3-70B's config.json")
    folder = parser.parse_args(arguments).model

    def run(command: str, flags: str) -> tuple[Any, float]:
        flags += f" --batch {BATCH} --seq {SEQ} --precision bf16 --json"
        done = measure(("-m", "shardwright", command, f"hf:{folder}", *flags.split()))
        if command == "size":
            print(f"size took {done.cpu_s:.0f} s of CPU time on {os.cpu_count()} cores")
            print(*(line for _, line in done.messages), sep="\n", flush=True)
        return json.loads(done.output), done.wall_s

    rows, size_s = run("size", f"--gpus {GPUS} --tokens {TOKENS} --days {DAYS}")
    verdicts, plans_s = [len(rows) == len(GPUS.split(","))], []
    for row in rows:
        summary, plan_s = run("plan", f"--cluster {row['cluster']}")
        plans_s.append(plan_s)
        agrees = all(row[key] == summary[key] for key in ("parallelism", "tokens_per_s", "mfu"))
        devices = load_cluster(row["cluster"]).devices
        smaller = f"{max(n for n in gpu_counts(PER_NODE, BATCH) if n < devices)}x{row['gpu']}"
        try:
            days = TOKENS / run("plan", f"--cluster {smaller}")[0]["tokens_per_s"] / DAY_S
        except ProcessFailed as error:
            raise SystemExit(f"plan failed on {smaller}, with {error}") from None
        verdicts.append(agrees and row["days"] <= DAYS < days)
        print(
            f"{'ok  ' if verdicts[-1] else 'MISS'} {row['cluster']}: a predicted "
            f"{row['days']:.1f} days, and {days:.1f} on {smaller}. plan "
            f"{'agrees' if agrees else 'differs'}, in {plan_s:.0f} s",
            flush=True,
        )
    ratio = size_s / statistics.mean(plans_s)
    verdicts.append(ratio <= MOST_PLANS)
    print(
        f"{'ok  ' if verdicts[-1] else 'MISS'} size took {size_s:.0f} s, {ratio:.1f} "
        f"times the mean of those plans  target {MOST_PLANS}"
    )
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
