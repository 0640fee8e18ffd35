"""The report in a real browser, with no network, at the widths of a laptop and of a phone."""

import shutil

import pytest

from launcher.storage.rundir import Result
from launcher.tracking.report import write_report
from tests.tracking.support import MARKUP, make_run, write_lines

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")
LOSS = "[data-metric=loss]"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    make_run(
        root / "long",
        Result("completed", 3000),
        losses=[5 / step**0.3 + step % 2 / 9 for step in range(1, 3001)],
    )
    short = make_run(root / "<i>%{x}", Result("failed", 6, reason=MARKUP), seed=1)
    values = [{"embed": 1.0, MARKUP: value} for value in (1.0, 1.1, 500.0)]
    write_lines(
        short.layers_file, [{"step": step, "activation_rms": one} for step, one in enumerate(values, 1)]
    )
    return write_report(root / "long", short.path, out=root / "both.html")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


def opened(browser, report, width):
    page, faults = browser.new_context(viewport={"width": width, "height": 800}, offline=True).new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url)
    )
    page.goto(report.as_uri())
    page.locator(LOSS).scroll_into_view_if_needed()
    page.wait_for_selector(f"{LOSS} .js-line")
    return page, faults


def of_chart(page, expression):
    return page.locator(LOSS).evaluate(f"chart => chart.{expression}")


@pytest.mark.parametrize("width", [1366, 375])
def test_every_chart_is_drawn_and_the_page_fits_the_screen(browser, report, width):
    page, faults = opened(browser, report, width)
    for chart in page.locator(".chart").all():
        chart.scroll_into_view_if_needed()
        chart.locator("svg.main-svg").first.wait_for()
        assert 280 < chart.bounding_box()["width"] <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width and not faults
    labels = page.locator("[data-quantity=activation_rms] .ytick").all_text_contents()
    assert list(filter(None, labels)) == ["embed", MARKUP]
    assert MARKUP in page.locator(".blow-up").inner_text()


def test_a_reader_can_read_values_hide_a_run_smooth_zoom_and_change_the_axis(browser, report):
    page, faults = opened(browser, report, 1366)
    page.locator("[data-run]").first.uncheck()
    assert of_chart(page, "data.map(trace => trace.y)") == [[9, 3, 2.25, 1.8, 1.5]]

    page.locator(LOSS).scroll_into_view_if_needed()
    box = page.locator(f"{LOSS} .point").nth(2).bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x, y, steps=3)
    assert page.locator(f"{LOSS} .hovertext").text_content() == "2.2500 at step 4<i>%{x}"
    page.mouse.click(x, y)
    page.wait_for_selector("#command:has-text('--step 4')")

    page.mouse.move(x - 80, y - 50)
    page.mouse.down()
    page.mouse.move(x + 40, y + 10, steps=5)
    page.mouse.up()
    page.wait_for_timeout(500)
    low, high = of_chart(page, "layout.xaxis.range")
    assert 2 < low < 4 < high < 5

    page.locator("#smoothing").fill("0.5")
    assert of_chart(page, "data[0].y")[:2] == pytest.approx([9, (4.5 + 3) / 1.5])
    for axis, last in {"tokens": 2160, "flops": 6e9, "hours": 2160 / 100 / 3600}.items():
        page.locator("#axis").select_option(axis)
        assert of_chart(page, "data[0].x")[-1] == pytest.approx(last)
    assert not faults
