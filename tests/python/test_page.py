"""The HTML report, in headless Chromium."""

import json
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

import remate
from sample_graphs import HOSTILE, hostile_plan, training_graph


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path, width=1100, scheme="light"):
        emulate = self.driver.execute_cdp_cmd
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        emulate("Emulation.setDeviceMetricsOverride", screen)
        feature = {"name": "prefers-color-scheme", "value": scheme}
        emulate("Emulation.setEmulatedMedia", {"features": [feature]})
        self.driver.get(path.as_uri())

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def value(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def rows(self, table):
        rows = f"[...document.querySelectorAll('#{table} tbody tr')]"
        return self.value(f"{rows}.map(row => [...row.cells].map(cell => cell.textContent))")


@pytest.fixture(scope="module")
def driver():
    path = shutil.which("chromedriver")
    assert path, "run this through make, which fetches Chromium"
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    options.add_argument("--headless")
    options.add_argument("--no-sandbox")  # CI runs as root
    options.add_argument("--disable-dev-shm-usage")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost")
    with webdriver.Chrome(options, webdriver.ChromeService(path)) as chromium:
        yield chromium


@pytest.fixture
def page(driver):
    page = Page(driver)
    yield page
    # A script's error is logged, and so is any load, since the page's policy forbids them all.
    assert driver.get_log("browser") == []
    assert page.value("performance.getEntriesByType('resource').length") == 0


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    remate.plan(training_graph(folder, 12), solver="keep-all").report(
        folder / "plan.html", time_limit=0.5
    )
    return folder / "plan.html"


def test_it_opens_at_the_peak(page, report):
    page.open(report)
    assert page.find("#position").text == "Step 13 of 36: 17.3 KiB, running block11/backward"
    assert [part.text for part in page.find("#roles").find_elements("tag name", "span")] == [
        "weights 1.17 KiB",
        "optimizer state 2.34 KiB",
        "gradients 1.07 KiB",
        "activations 12.7 KiB",
        "workspace 50 B",
    ]
    assert page.rows("alive")[0] == ["block11", "2.39 KiB", "", "5", "block11/forward:0"]
    for words in ("plain", "budget 17.3 KiB", "recomputed", "proven bound", "chen-sqrt"):
        assert words in page.find("body").text


@pytest.mark.parametrize("width", [1100, 375])
def test_pointing_shows_what_is_alive(page, report, width):
    page.open(report, width)
    assert page.value("document.documentElement.scrollWidth") <= width
    svg = page.find(f"#memory .{'wide' if width > 720 else 'narrow'} svg")
    left, right, whole = (
        float(svg.get_dom_attribute(name)) for name in ("data-left", "data-right", "width")
    )
    assert svg.size["width"] / whole > 0.9, "the text would be too small"

    def point_at(step):
        share = (left + (right - left) * (step - 0.5) / 36) / whole - 0.5
        return ActionChains(page.driver, 0).move_to_element_with_offset(
            svg, round(share * svg.size["width"]), 0
        )

    point_at(3).perform()
    assert page.find("#position").text == "Step 3 of 36: 7.42 KiB, running block2/forward"
    assert [row[1] for row in page.rows("alive")[:4]] == ["2.25 KiB", *["1.27 KiB"] * 2, "300 B"]
    point_at(5).click().perform()
    point_at(9).perform()
    assert page.find("#position").text.startswith("Step 5 ")
    page.find("#step").send_keys(Keys.RIGHT)
    assert page.find("#position").text.startswith("Step 6 ")
    page.find("#to-peak").click()
    assert page.find("#position").text.startswith("Step 13 ")


def test_the_layer_table_sorts_and_filters(page, report):
    page.open(report)
    assert [row[:2] for row in page.rows("layers")[:2]] == [
        ["block11", "2.39 KiB"],
        ["block0", "2.25 KiB"],
    ]
    names = [f"block{index}" for index in range(12)]
    for expected in (names, names[::-1]):
        page.find("#layers th").click()
        assert [row[0] for row in page.rows("layers")] == expected
    page.find("#filter").send_keys("K1")
    assert [row[0] for row in page.rows("layers")] == ["block11", "block10", "block1"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_and_plots_follow_the_colour_scheme(page, report, scheme):
    page.open(report, scheme=scheme)

    def is_dark(selector, name):
        colour = page.value(f"getComputedStyle(arguments[0]).{name}", page.find(selector))
        return sum(json.loads(f"[{colour[4:-1]}]")) < 384

    assert is_dark("body", "backgroundColor") == is_dark("svg path", "fill") == (scheme == "dark")
    assert is_dark("body", "color") == is_dark("svg text", "fill") == (scheme == "light")


def test_hostile_names_stay_text(page, tmp_path):
    plan = hostile_plan(tmp_path)[1]
    plan.report(tmp_path / "plan.html", time_limit=0.1)
    page.open(tmp_path / "plan.html")
    for table in ("layers", "alive"):
        assert sorted(row[0] for row in page.rows(table)) == sorted(HOSTILE)
    assert page.find("h1").text == page.driver.title == f"Remate plan: {HOSTILE[0]} {HOSTILE[1]}"
    counts = "[window.broken, document.scripts.length, document.images.length]"
    assert page.value(counts) == [None, 2, 0]

    (tmp_path / "cell.html").write_text(plan._repr_html_())
    page.open(tmp_path / "cell.html")
    assert page.value(counts) == [None, 0, 0]
    assert "planned peak" in page.find("table").text
    assert HOSTILE[1] in page.find("svg").text
    assert HOSTILE[0] in page.find("svg").accessible_name


def test_a_profile_adds_the_measured_line(page, tmp_path):
    plan = remate.plan(training_graph(tmp_path, 1), "100%")
    profile = remate._core.profile_plan(plan, [[1.0] * 3], [2000, 3072, 1000], 10)
    profile.plan.report(tmp_path / "plan.html")
    page.open(tmp_path / "plan.html")
    assert "measured peak\n3.00 KiB" in page.find("dl").text
    assert "3.37 KiB, 3.00 KiB measured" in page.find("#position").text
    assert page.find("#memory .wide .line.text:nth-last-of-type(3)").size["width"] > 800


def test_ten_thousand_ops_with_long_names_make_a_small_page(page, tmp_path):
    graph = training_graph(tmp_path, 3334, layer_name=lambda at: f"{'deep/' * 60}{at}")
    remate.plan(graph, solver="chen-sqrt").report(tmp_path / "plan.html", time_limit=0.1)
    assert (tmp_path / "plan.html").stat().st_size < 5_000_000
    page.open(tmp_path / "plan.html")
    assert page.value("document.querySelectorAll('*').length") < 3000
    assert page.rows("alive")[-1][0] == "3234 more"
    page.find("#more").click()
    assert len({row[0] for row in page.rows("layers")}) == 400
