"""The HTML report, in headless Chromium."""

import functools
import http.server
import threading

import pytest
from selenium.webdriver import ActionChains

import uopc
from tests.support.awkward import NAME, awkward_profile
from uopc import Tensor, jit
from uopc.engine.observe.records import ProfileData
from uopc.viz.report import report_html


def written(path, page):
    path.write_text(page, "utf-8")
    return path


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of a step of 500 kernels, of which one is slow."""
    small, large = Tensor.rand(16, 16).realize(), Tensor.rand(1024, 1024).realize()

    @jit
    def step(x):
        for _ in range(500):
            x = (x @ small).tanh().T.contiguous()
        return x, large @ large  # The slow line.

    with uopc.profile() as profile:
        step(Tensor.rand(16, 16).realize())
    profile.save_html(path := tmp_path_factory.mktemp("report") / "report.html")
    return path


def test_the_slowest_kernel_is_explained_at_once(browser, report):
    browser.open(report)
    panel = browser.one("aside").text
    for fact in ("# The slow line.", "test_report_in_a_browser.py:", "of the limit of", "for "):
        assert fact in panel
    assert len(browser.all("#graph details[open] .box")) >= 500
    browser.click("aside summary", -1)
    assert "define void" in browser.one("aside [data-source]").text
    assert browser.complaints() == []


def test_every_view_chooses_a_kernel(browser, report):
    browser.open(report)
    browser.click("#graph details[open] .box", 250)
    assert "tanh" in browser.one("aside").text
    assert "tanh" in browser.one("#kernels tr.chosen").text
    assert len(browser.all(".edge.chosen")) == 2
    browser.click("#roofline [data-kernel='0']")
    assert "# The slow line." in browser.one("aside").text
    browser.click("#lines [data-line='1']")
    assert "# The slow line." not in browser.one("aside").text
    browser.click("aside button")
    assert "Why stored" in browser.one("aside").text
    assert browser.complaints() == []


def test_tables_sort_and_filter_and_the_timeline_zooms(browser, report):
    browser.open(report)
    browser.click("#kernels th", 2)
    assert int(browser.all("#kernels tbody td")[2].text) > 400
    browser.one("nav input").send_keys("SLOW line")
    shown = [row for row in browser.all("#kernels tbody tr") if row.is_displayed()]
    assert [row.get_attribute("data-kernel") for row in shown] == ["0"]

    canvas = browser.one("canvas")
    picture = functools.partial(browser.driver.execute_script, "return arguments[0].toDataURL()")
    whole = picture(canvas)
    ActionChains(browser.driver).drag_and_drop_by_offset(canvas, 200, 0).perform()
    assert picture(canvas) != whole
    ActionChains(browser.driver).move_to_element_with_offset(canvas, 0, 50).double_click().perform()
    assert picture(canvas) == whole
    assert browser.complaints() == []


def test_it_follows_the_colour_scheme(browser, report):
    browser.open(report)
    for scheme, is_bright in (("dark", False), ("light", True)):
        browser.prefer(scheme)
        colour = browser.one("body").value_of_css_property("background-color")
        assert (int(colour.split(",")[1]) > 128) is is_bright
    assert browser.complaints() == []


def test_awkward_names_and_an_empty_profile(browser, tmp_path):
    browser.open(written(tmp_path / "awkward.html", report_html(awkward_profile())))
    browser.click("#kernels [data-kernel='1']")
    assert NAME.encode(errors="backslashreplace").decode() in browser.one("aside").text
    assert browser.all("blink, [planted]") == []
    assert browser.complaints() == []
    browser.open(written(tmp_path / "empty.html", report_html(ProfileData())))
    assert "No kernel ran" in browser.one("body").text
    assert browser.complaints() == []


def test_the_check_notices_an_error_and_a_request(browser, tmp_path):
    browser.open(written(tmp_path / "error.html", "<script>missing()</script>"))
    assert ["missing is not defined" in each for each in browser.complaints()] == [True]

    written(tmp_path / "style.css", "")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/style.css"
        browser.open(written(tmp_path / "request.html", f'<link rel="stylesheet" href="{url}">'))
        server.shutdown()
    assert f"request: {url}" in browser.complaints()
