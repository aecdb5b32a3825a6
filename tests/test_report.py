"""The report, in headless Chromium."""

import os
import shutil

import pytest

from helpers import topic_lines, train_inline
from rayvec.cli.main import main

HOSTILE = [
    "</script><script>window.hacked=1</script>",
    "<img src=x onerror=window.hacked=1>",
    "[bold]",
    "<!--",
]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    if not (chromium := os.environ.get("CHROMIUM") or shutil.which("chromium")):
        pytest.skip("needs Chromium: put it on PATH, or name it in CHROMIUM")
    from playwright.sync_api import sync_playwright

    folder = tmp_path_factory.mktemp("report")
    run, questions = folder / "<b>run", folder / "<i>questions"
    questions.write_text(": <u>one\nt0w0 t0w1 t1w0 t1w1\n: two\nt0w0 t0w1 t2w0 t2w1\na b c d\n")
    (held_out := folder / "held-out").write_text("t0w0 t0w1 t0w2\n")
    lines = [*topic_lines(), *[HOSTILE[:2]] * 20, *[[token] for token in HOSTILE] * 20]
    train_inline(lines, run, phrases=1, eval=questions, validation=held_out, trainers=2)
    assert main(["report", str(run)]) == 0
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        page.problems, page.fetched = [], []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("console", lambda message: page.problems.append(message.text))
        page.on("request", lambda request: page.fetched.append(request.url))
        page.goto((run / "report.html").as_uri())
        yield page


def test_the_page_is_whole_and_needs_nothing_else(page):
    assert (page.problems, len(page.fetched)) == ([], 1)
    titles = {
        "Training",
        "Epochs",
        "Scores",
        "Input",
        "Where the time went",
        "Settings",
        "Top phrases",
    }
    assert titles <= set(page.locator("h2").all_inner_texts())
    assert page.locator("svg polyline").count() == 5
    assert page.evaluate(
        "canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"
    )


def test_scores_are_charted_by_epoch_and_low_coverage_is_marked(page):
    charts = page.locator("section", has=page.locator("h2", has_text="Epochs")).locator("figure")
    titles = ["Held-out loss", "<i>questions (low coverage): accuracy"]
    assert charts.locator("figcaption").all_inner_texts() == titles
    assert charts.locator("circle").count() == 4
    assert page.locator("td .warning").all_inner_texts() == ["2 of 3: low", "1 of 2: low"]


def test_numbers_stay_on_one_line(page):
    page.set_viewport_size({"width": 160, "height": 720})
    broken = """[...document.querySelectorAll("td")].filter((cell) => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        return /^[\\d,.]+$/.test(cell.textContent) && range.getClientRects().length > 1;
    }).length"""
    count = page.evaluate(broken)
    page.set_viewport_size({"width": 1280, "height": 720})
    assert count == 0


def test_search_and_clicks_show_neighbours(page):
    page.fill("#search", "t3w0")
    tokens = page.locator("#neighbors li span:first-child").all_inner_texts()
    assert len(tokens) == 10 and all(token.startswith("t3") for token in tokens)
    page.click("#neighbors li")
    assert page.inner_text("#status") == f"Nearest to {tokens[0]}"
    x, y = page.evaluate("place(byToken.get('t5w0'))")
    page.click("#map", position={"x": x, "y": y})
    assert page.inner_text("#status").startswith("Nearest to t5")
    page.fill("#search", "nothing")
    assert page.inner_text("#status").startswith("Not among")


def test_the_map_keeps_topics_together(page):
    strays = """points.filter((p) => /^t\\d/.test(p.token)).filter((p) => {
        const away = (q) => (q === p ? Infinity : Math.hypot(p.x - q.x, p.y - q.y));
        const nearest = points.reduce((a, b) => (away(b) < away(a) ? b : a));
        return nearest.token.slice(0, 2) !== p.token.slice(0, 2);
    }).length"""
    assert page.evaluate(strays) <= 4


def test_tokens_and_names_stay_text(page):
    for token in HOSTILE:
        page.fill("#search", token)
        assert page.inner_text("#status") == f"Nearest to {token}"
    text = page.inner_text("body")
    assert all(name in text for name in ("<b>run", "<i>questions", "<u>one", "_".join(HOSTILE[:2])))
    assert page.locator("img, i, u").count() == 0 and page.evaluate("window.hacked") is None
