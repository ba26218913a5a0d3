"""Renders the report as one self-contained HTML page."""

import base64
import hashlib
import html
import re
from importlib import resources

import jinja2

from costmodel.units import format_bytes, format_seconds
from planner.plan import words
from planner.plan.parallelism import parallel_form
from planner.plan.program import PlanData
from shardwright.report import costs, overview
from shardwright.report.details import split_family
from shardwright.report.difference import difference
from shardwright.report.experts import expert_lines, expert_maps
from shardwright.report.findings import findings, named_ops
from shardwright.report.outline import Outline
from shardwright.report.page_data import page_data
from shardwright.report.peak import peak_rows
from shardwright.report.pipeline import schedule_text, stage_rows
from shardwright.report.summary import figures, opening, savings

_STYLES = "base", "overview", "graph", "inspector", "timeline", "pipeline"
# They share one scope, in this order.
_SCRIPTS = (
    *("base", "mesh", "slices", "inspector", "viewport", "graph", "search"),
    *("timeline", "pipeline", "main"),
)


def page(named: tuple[str, PlanData], other: tuple[str, PlanData] | None = None) -> str:
    """The page for a (name, plan) pair. With `other`, it starts by comparing the two."""
    (name, plan), plans = named, [named, other] if other else [named]
    program, outline = plan.program, Outline(plan.program)
    events = program.stages[program.slowest].events
    every_event = [event for stage in program.stages for event in stage.events]
    changed = difference(plan, other[1], outline, (name, other[0])) if other else None
    script = "\n".join(_asset(f"{part}.js") for part in _SCRIPTS)
    template = _environment().get_template("page.html")
    return template.render(
        name=name,
        other_name=other and other[0],
        plan=plan,
        summary=figures(plan),
        opening=opening(plan),
        form=str(parallel_form(plan)),
        axes=overview.axes(plan),
        axis_times=costs.collectives_by_axes(program),
        times=overview.time_parts(events),
        sizes=words.memory_parts(plan.program.memory),
        peak_rows=peak_rows(plan, outline),
        savings=list(savings(plan)),
        expert_lines=list(expert_lines(plan)),
        expert_maps=list(expert_maps(outline)),
        gap=plan.lower_bound_s and overview.optimality_gap(plan),
        stages=stage_rows(plan),
        pipelines=[(x, y, stage_rows(y)) for x, y in plans if y.program.is_pipeline],
        slowest=program.slowest,
        fullest=program.fullest,
        peak_texts=[overview.peak_text(program, stage) for stage in range(program.stage_count)],
        every_part=overview.time_parts(every_event),
        every_memory=[event.memory for event in every_event],
        summed=overview.summed_text(plan.program),
        overlaps=any(event.launched_s is not None for event in every_event),
        regathers=any(event.is_repeat and event.collective for event in every_event),
        compute_s=sum(event.time_s for event in events if event.op and not event.collective),
        exposed_s=sum(event.time_s for event in events if event.collective),
        costly_ops=costs.costliest_ops(plan, outline),
        costly_calls=costs.costliest_collectives(plan, outline),
        findings=[
            (own_name, each is plan, finding, *named_ops(own, finding.ops))
            for own_name, each in plans
            for own in [outline if each is plan else Outline(each.program)]
            for finding in findings(each, own)
        ],
        difference=changed,
        data=page_data([each for _, each in plans], outline, changed),
        style="\n".join(_asset(f"{part}.css") for part in _STYLES),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def framed(plan: PlanData) -> str:
    """The page in an iframe, which keeps its styles and scripts apart from a notebook's."""
    return (
        '<iframe title="Shardwright plan" sandbox="allow-scripts" allow="clipboard-write *" '
        f'style="width:100%;height:760px;border:0" srcdoc="{html.escape(page(("", plan)))}">'
        "</iframe>"
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "seconds": format_seconds,
        "bytes": format_bytes,
        "seconds_change": words.seconds_change,
        "bytes_change": words.bytes_change,
        "percent": words.percent,
        "counted": words.counted,
        "kind": words.kind_text,
        "split_family": split_family,
        "grid": lambda mesh, stages: words.grid_text(stages, mesh),
        "mesh": words.mesh_text,
        "axes": words.axes_text,
        "memory": words.memory_text,
        "memory_kinds": overview.memory_kinds,
        "schedule": schedule_text,
        "printable": words.printable,
        "path_parts": re.compile(r"[^.:]*[.:]|[^.:]+").findall,
    }
    return environment
