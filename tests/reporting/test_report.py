import shutil
import warnings

import pytest

from ktbench.reporting.figures import FIGURE_NAMES
from ktbench.reporting.leaderboard import build_leaderboards
from ktbench.reporting.report import write_report
from tests.made_up_runs import JOINT, NAIVE, MadeUp, made_up_runs

ODD = "_<i>$\\frac$学</i>&amp;"
SWEEP = [MadeUp(f"ewc:strength={strength}") for strength in (1, 10, 100)]
RUNS = made_up_runs(
    [NAIVE, JOINT, MadeUp(ODD), *SWEEP],
    schools=[ODD, "south", "west"],
    orders=2,
    benchmark=f"</title>{ODD}",
    caveat=f"An extract of {ODD}.",
)
FAILING = MadeUp("wild", fails_on_folds=(0, 1))


def write_quietly(runs, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("error", RuntimeWarning)
        return write_report(runs, folder)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return write_quietly(RUNS, tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


def test_figures_and_exports_lie_beside_the_page(report):
    for name in FIGURE_NAMES:
        assert (report.parent / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (report.parent / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    for suffix in ("json", "csv", "md", "tex"):
        assert "running-average" in (report.parent / f"leaderboard.{suffix}").read_text("utf-8")


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_works_alone_in_a_browser(report, browser, tmp_path, width):
    address = shutil.copy(report, tmp_path / "alone.html").as_uri()
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    problems, requests = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)

    assert page.locator("table").first.get_attribute("class").startswith("leaderboard")
    for row in build_leaderboards(RUNS)[0].frame.itertuples():
        line = page.locator("table.leaderboard tr").filter(has_text=f"{row.rank}{row.strategy}")
        assert line.locator("td").first.inner_text() == f"{row.auroc:.3f}"
    headings = page.locator("table.leaderboard th.group").all_inner_texts()
    assert headings == ["No student data kept", "Student data kept", "Floor"]
    assert page.locator("table.differences tbody th.name").count() == 7
    drawn = page.evaluate("[...document.images].filter(i => i.naturalWidth && i.alt).length")
    assert drawn == len(FIGURE_NAMES)
    assert page.locator(".caution").all_inner_texts()[1] == f"An extract of {ODD}."
    assert "Simulated" in page.locator(".caution").first.inner_text()
    assert page.locator("i").count() == 0

    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [address]


def test_a_report_of_failures_says_why_and_drops_older_figures(report, tmp_path):
    folder = shutil.copytree(report.parent, tmp_path / "again")
    (folder / "figures" / "mine.png").write_bytes(b"")
    page = write_quietly(made_up_runs([FAILING]), folder).read_text("utf-8")
    assert "2 of 2 runs failed (the loss is not finite)" in page
    assert [path.name for path in (folder / "figures").iterdir()] == ["mine.png"]


def test_split_results_share_a_page(tmp_path):
    runs = made_up_runs([NAIVE], schools=["north"]) + made_up_runs([NAIVE], all_right=["north"])
    runs += made_up_runs([NAIVE], schools=["a", "b"], all_right=["a", "b"])
    page = write_quietly(runs, tmp_path).read_text("utf-8")
    assert page.count("Ranked apart from the other results") == 3
    assert len(list(tmp_path.glob("figures/*/ranking.png"))) == 2


def test_a_long_stream_shows_a_selection_of_schools(tmp_path):
    schools = [f"school {number}" for number in range(40)]
    runs = made_up_runs([NAIVE], schools=schools, students=4, folds=1)
    page = write_quietly(runs, tmp_path).read_text("utf-8")
    assert "Of the 40 schools, 16 evenly spaced" in page
    assert all(f"<div>{school}</div>" in page for school in schools)
