"""The pages in Firefox, wide and at a phone's width, by keyboard and by mouse."""

import pytest

from tests.shardwright.report import firefox
from tests.shardwright.report.firefox import DOWN, ENTER, ESCAPE, RIGHT
from tests.shardwright.report.test_page import FITS, OVERLAPS, PANEL_IS_IN_SIGHT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not firefox.PROGRAM, reason="no Firefox on PATH: install firefox-esr"),
]


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with firefox.started(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture(params=[1366, 390])
def width(request):
    return request.param


def test_the_keyboard_reaches_the_schedule_a_pin_and_the_timeline(
    tab, run, folder, piped_plan, width
):
    assert run("report", "piped.json", "-o", "piped.html")[0] == 0
    tab.open(folder / "piped.html", width)
    assert tab.value(FITS) and tab.value(f"({OVERLAPS})()") == []
    tab.tab_to("#schedule")
    tab.press([RIGHT, RIGHT, DOWN])
    assert tab.text("#pass").startswith("Stage 1, forward of micro-batch 2")

    tab.press(["/", *"blocks.7.2:linear", ENTER])
    assert tab.text("#inspector h3") == "blocks.7.2:linear#1" and tab.value(PANEL_IS_IN_SIGHT)
    tab.tab_to(".offer button")
    tab.press(ENTER)
    tab.wait_for("document.querySelector('#notice').textContent.startsWith('Copied --pin')")
    assert tab.text("#notice").endswith(" --stages 4")
    tab.tab_to("#inspector [type=number]")
    tab.press("99")
    assert "devices that run this op" in tab.text("#device-fault")
    tab.press(ESCAPE)
    assert tab.value("document.activeElement.matches('.node[aria-current=true]')")

    tab.tab_to("#tracks")
    tab.press([RIGHT] * 4)
    assert "holding up to" in tab.text("#readout") and tab.value(FITS)


def test_a_click_selects_an_op_and_its_link_finds_it_again(tab, folder, width):
    tab.open(folder / "a.html", width)
    tab.click(".node.folder")
    tab.click("[title='blocks.0.up:linear#1']")
    tab.open(folder / "a.html", width, tab.value("location.hash"))
    assert tab.text("#inspector h3") == "blocks.0.up:linear#1" and tab.value(PANEL_IS_IN_SIGHT)
    assert tab.value(FITS) and tab.value(f"({OVERLAPS})()") == []


def test_a_comparison_fits_the_screen_and_draws_the_second_schedule(
    tab, run, folder, piped_plan, width
):
    assert run("report", "lean.json", "piped.json", "-o", "both.html")[0] == 0
    tab.open(folder / "both.html", width)
    tab.wait_for("document.querySelector('#schedule .part-backward') !== null")
    assert tab.value(FITS)
