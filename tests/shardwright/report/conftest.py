import os
import shutil
import subprocess
from pathlib import Path

import pytest

import shardwright
from benchmarks.report import NO_BROWSER, chromium
from shardwright.cli import main
from tests.shardwright.report import job


def _plan(which, **options):
    return shardwright.plan(which.model(), which.batch, **options)


@pytest.fixture(scope="session")
def plan():
    """It has two axes, an all-to-all, an uneven split, an op with no rule and a blocked split."""
    return _plan(job.job, cluster="1x4xH100", mode="fsdp+tensor")


@pytest.fixture(scope="session")
def other_plan():
    return _plan(job.job, cluster="2x2xA100-80GB", mode="data")


@pytest.fixture(scope="session")
def lean_plan():
    """It has micro-batches, recompute, mixed precision and a table on the host."""
    return _plan(job.lean, mode="fsdp", pins={"table": {"device": "cpu"}}, **job.LEAN)


@pytest.fixture(scope="session")
def unrolled_plan():
    return _plan(job.unrolled, cluster="2xcpu", mode="fsdp")


@pytest.fixture(scope="session")
def piped_plan(folder):
    """It is also saved as piped.json."""
    found = _plan(job.tied, **job.PIPED)
    found.save(folder / "piped.json")
    return found


@pytest.fixture(scope="session")
def folder(tmp_path_factory, plan, other_plan, lean_plan):
    """Holds a.json and b.json, two plans for one model, a.html, lean.json and regather.json."""
    folder = tmp_path_factory.mktemp("report")
    plan.save(folder / "a.json")
    other_plan.save(folder / "b.json")
    lean_plan.save(folder / "lean.json")
    shutil.copy(
        Path(__file__).parents[2] / "planner/plan/plan_format_1.json", folder / "regather.json"
    )
    assert main(["report", str(folder / "a.json"), "-o", str(folder / "a.html")]) == 0
    return folder


@pytest.fixture
def run(folder, capfd, monkeypatch):
    """Runs the command in `folder`, and returns its status, its output and its errors."""
    monkeypatch.chdir(folder)
    return lambda *words: (main(list(map(str, words))), *capfd.readouterr())


@pytest.fixture
def shell_words(tmp_path):
    """What a real shell makes of some pasted text, in which it must find nothing to run."""

    def words(text):
        line = f"printf '%s\\0' {text}"
        done = subprocess.run(["sh", "-c", line], cwd=tmp_path, capture_output=True, check=True)
        assert not (tmp_path / "ran").exists()
        return done.stdout.decode().split("\0")[:-1]

    return words


# Playwright keeps an event loop running in this thread, so it ends with each file's tests.
@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_BROWSER)
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser, folder):
    """Opens a file. The test fails on any console message, dialog, or request for another file."""
    contexts, faults = [], []

    def open_page(path=folder / "a.html", width=1366, **settings):
        context = browser.new_context(
            viewport={"width": width, "height": 820},
            permissions=["clipboard-read", "clipboard-write"],
            **settings,
        )
        contexts.append(context)
        context.on("request", lambda sent: sent.url == path.as_uri() or faults.append(sent.url))
        context.on("console", lambda message: faults.append(message.text))
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page = context.new_page()
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
