"""`report` and `explain`, and the other commands that write a report."""

import html
import itertools
import json
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from costmodel.units import format_bytes, format_seconds
from shardwright.plans import Plan
from tests.shardwright.report import job

ROOT = Path(__file__).parents[3]
QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')  # a string in DOT's grammar


def test_help_explain_and_report_import_neither_torch_nor_the_solver(folder, tmp_path):
    plan, other = str(folder / "a.json"), str(folder / "b.json")
    lines = [["--help"], ["explain", plan], ["explain", plan, "head:linear#1"]]
    lines += [["report", plan, "-o", str(tmp_path / name)] for name in ("r.dot", "r.json")]
    lines += [["report", plan, other, "-o", str(tmp_path / "r.html")]]
    script = f"""
import sys, shardwright.cli
assert not any(map(shardwright.cli.main, {lines}))
assert shardwright.Plan.load({plan!r})._repr_html_()
assert not {{"torch", "ortools", "transformers"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_plan_writes_the_page_that_report_makes_from_its_file(run):
    options = "--cluster", "2xcpu", "--json", "-o", "p.json", "--report", "p.html"
    status, output, _ = run("plan", f"{job.__file__}:small", *options)
    assert status == 0 and json.loads(output) == Plan.load("p.json").summary()
    assert run("report", "p.json", "-o", "again.html") == (0, "", "")
    assert Path("p.html").read_text() == Path("again.html").read_text()


def test_train_writes_the_report_of_the_plan_that_ran(run):
    options = "--devices", "1", "--steps", "1", "--out", "run"
    status, _, errors = run("train", f"{job.__file__}:small", *options)
    assert status == 0, errors
    assert run("report", "run/plan.json", "-o", "again.html")[0] == 0
    assert Path("run/report.html").read_text() == Path("again.html").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report a.json -o a.json", "would overwrite an input"),
        ("report a.json -o b.json", "holds a plan, which would be lost"),
        ("report a.json -o r.pdf", "End its name in .html"),
        ("report a.json -o nowhere/r.html", "there is no folder nowhere"),
        ("report a.json b.json -o r.dot", "holds one plan"),
        ("report a.html -o r.html", "a.html is damaged or is no plan"),
        ("report none.json -o r.html", "can't read the plan none.json"),
        ("plan none.py --report r.pdf", "End its name in .html"),
        ("plan none.py --report x.json -o x.json", "Give each its own file"),
        ("explain a.json qkv", "Did you mean 'blocks.0.qkv'?"),
    ],
)
def test_bad_input_is_refused_and_no_file_changes(run, folder, line, message):
    def files():
        return {path: path.stat().st_mtime_ns for path in folder.iterdir()}

    before = files()
    status, output, errors = run(*line.split())
    assert (status, output) == (2, "") and message in errors and errors.count("\n") == 1
    assert files() == before


def test_explain_gives_the_plans_figures_and_warnings(run, plan):
    status, text, _ = run("explain", "a.json")
    summary = plan.summary()
    assert status == 0 and len(text.splitlines()) < 100
    assert re.search(f"Predicted step +{format_seconds(summary['step_time_s'])}", text)
    assert re.search(f"Predicted peak +{format_bytes(summary['peak_memory_bytes'])}", text)
    for style, figures in summary["baselines"].items():
        assert re.search(rf"\n{re.escape(style)} .* {format_seconds(figures['step_time_s'])}", text)
    assert "has no rule" in text and "6 heads can't be split 4 ways" in text


@pytest.mark.parametrize(
    ("subject", "ops"), [("blocks.1", r"blocks\.1[.:]"), ("blocks.*.up", r"blocks\.\d\.up:")]
)
def test_explain_sums_a_modules_ops(run, plan, subject, ops):
    inside = [op for op in plan.program.ops if re.match(ops, op.name)]
    text = run("explain", "a.json", subject)[1]
    assert text.startswith(f"{subject}: {len(inside)} ops")
    own = [event for event in plan.program.stages[0].events if re.match(ops, event.op)]
    assert f"Predicted time: {format_seconds(sum(event.time_s for event in own))}" in text
    assert f"{format_seconds(sum(event.hidden_s for event in own))} more is overlapped" in text


def test_explain_gives_an_ops_source_and_pins_quoted_for_a_shell(run, shell_words):
    text = run("explain", "a.json", f"odd.{job.SHELL}:linear#1")[1]
    assert "x = Halve.apply(self.odd[SHELL](x))" in text and f"{job.__file__}:" in text
    flags = [shell_words(flag) for flag in re.findall("--pin .*", text)]
    assert len(flags) == 6 and all(len(words) == 2 for words in flags)
    assert flags[0][1].startswith("odd.it's $(touch ran)")


def test_explain_and_dot_show_the_savings(run, lean_plan):
    program, text = lean_plan.program, run("explain", "lean.json")[1]
    assert "gradient accumulation over 4 micro-batches." in text and "CPU offload of table" in text
    assert "  activation checkpointing in 3 of 3 blocks." in text
    for part, field in ("recompute", "recompute_s"), ("host-copies", "transfer_s"):
        time_s = sum(getattr(op, field) for op in program.ops)
        assert re.search(f"\n  {part} +{format_seconds(time_s)}", text)
    assert "runs again in backward" in run("explain", "lean.json", "blocks.0.0:linear#1")[1]
    assert format_bytes(program.host_bytes) in run("explain", "lean.json", "table:weight")[1]

    assert run("report", "lean.json", "-o", "lean.dot")[0] == 0
    source = Path("lean.dot").read_text(encoding="utf-8")
    assert '"blocks.0–2 ×3\\ncheckpointed"' in source and source.count('\\noffloaded"') == 2
    assert run("report", "regather.json", "-o", "regather.dot")[0] == 0
    assert "(again in backward)" in Path("regather.dot").read_text(encoding="utf-8")


def test_the_page_does_not_grow_with_the_micro_batches(lean_plan):
    def more(edge):
        reshards = tuple(
            replace(x, forward_runs=16 * x.forward_runs, backward_runs=16 * x.backward_runs)
            for x in edge.reshards
        )
        return replace(edge, reshards=reshards)

    program = lean_plan.program
    ops = [
        replace(
            op,
            inputs=tuple(map(more, op.inputs)),
            outputs=tuple(map(more, op.outputs)),
            exchanges=16 * op.exchanges,
        )
        for op in program.ops
    ]
    longer = replace(lean_plan, program=replace(program, ops=tuple(ops), micro_batches=64))
    assert len(longer._repr_html_()) < 1.01 * len(lean_plan._repr_html_())


def test_dot_has_each_op_once_with_its_name_as_text(run, plan):
    assert run("report", "a.json", "-o", "graph.dot")[0] == 0
    source = Path("graph.dot").read_text(encoding="utf-8")

    def lines_of(label):
        text = re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], label)
        return html.unescape(text).splitlines()

    nodes = dict(re.findall(rf"^ *(op\d+) \[label={QUOTED.pattern}", source, re.MULTILINE))
    names = [op.name for op in plan.program.ops if not re.match(r"blocks\.[12]", op.name)]
    assert sorted(lines_of(label)[0] for label in nodes.values()) == sorted(names)
    assert f"odd.{job.MARKUP}:linear#1" in source and '"blocks.0–2 ×3"' in source

    syntax = QUOTED.sub("", source)
    assert not set("<\"'$`\\") & set(syntax) and syntax.count("{") == syntax.count("}") == 2
    assert set(re.findall(r"op\d+", syntax)) == nodes.keys()
    assert re.search(r'-> \w+ \[label="all-to-all \d.*style=dashed', source)


@pytest.mark.parametrize("files", [("a.json", "b.json"), ("lean.json", "regather.json")])
def test_the_trace_has_each_plans_step_collectives_and_peak(run, files):
    assert run("report", *files, "-o", "trace.json")[0] == 0
    records = json.loads(Path("trace.json").read_text())["traceEvents"]
    for process, plan in enumerate(map(Plan.load, files), 1):
        summary, program = plan.summary(), plan.program
        own = [record for record in records if record["pid"] == process]
        lanes = {r["args"]["name"]: r["tid"] for r in own if r["name"] == "thread_name"}
        work = [r for r in own if r["ph"] == "X" and r["tid"] != lanes["phase"]]
        behind = [r for r in work if r["tid"] == lanes["overlapped"]]
        work = [r for r in work if r["tid"] != lanes["overlapped"]]
        for earlier, later in itertools.pairwise(behind):
            assert earlier["ts"] + earlier["dur"] <= later["ts"] + 1e-6
        hidden_us = sum(r["dur"] - r["args"]["exposed us"] for r in behind)
        assert hidden_us == pytest.approx(1e6 * program.stages[0].hidden_s, abs=1e-3 * len(behind))
        ends_ns = [round(1000 * (r["ts"] + r["dur"])) for r in work]
        assert [round(1000 * r["ts"]) for r in work] == [0, *ends_ns[:-1]]
        assert ends_ns[-1] == pytest.approx(1e9 * summary["step_time_s"], abs=1)

        calls = [r for r in work if r["tid"] == lanes["communication"]]
        calls = [r["name"].replace("-", "_") for r in calls for _ in range(r["args"]["runs"])]
        assert Counter(calls) == Counter(call.kind for call in program.stages[0].collectives())
        held = [sum(r["args"].values()) for r in own if r["ph"] == "C"]
        assert max(held) == summary["peak_memory_bytes"]
