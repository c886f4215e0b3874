"""The dashboard in headless Chromium, opened from file:// with the network off."""

import csv
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from memtwin import text

DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 720}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def screens():
    """A desktop's and a phone's tab. A new tab for each test would cost more than the test."""
    path = shutil.which("chromium")
    if not path and not os.environ.get("CI"):
        pytest.skip("needs chromium on the path")
    assert path, "CI must run the browser tests"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu"], chromium_sandbox=os.geteuid() != 0
        )
        yield [Screen(browser.new_page(offline=True, **options)) for options in (DESKTOP, PHONE)]


class Screen:
    def __init__(self, page):
        self.page, self.trouble = page, []
        page.set_default_timeout(60_000)  # CI shares its cores with the trace.
        page.on("console", lambda message: self.trouble.append(message.text))
        page.on("pageerror", lambda error: self.trouble.append(error.stack))
        page.on("dialog", lambda dialog: (self.trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: "/dashboard.html" in request.url or self.trouble.append(request.url))

    def settled(self):
        """A link changes the address first, and the view a moment later."""
        self.page.wait_for_function("() => drawn === location.hash")
        return self

    def visit(self, fragment):
        self.page.evaluate("fragment => { location.hash = fragment; }", fragment)
        return self.settled()

    def click(self, selector):
        self.page.locator(selector).first.click()
        return self.settled()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        return self.settled()

    def back(self):
        self.page.go_back()
        return self.settled()

    def all(self, selector):
        found = self.page.locator(selector).filter(visible=True).all_inner_texts()
        return [" ".join(each.split()).replace("\N{MINUS SIGN}", "-") for each in found]

    def words(self, selector):
        return " ".join(self.all(selector))

    def in_view(self, selector):
        box, size = self.page.locator(selector).first.bounding_box(), self.page.viewport_size
        return 0 <= box["y"] <= size["height"] - box["height"] and 0 <= box["x"] <= size["width"] - box["width"]

    def traces(self, name):
        return [each for each in self.page.locator(".chart").first.evaluate("e => e.data") if each.get("name") == name]

    def cells(self):
        """The map's cells by row and column: the outcome that each is painted as, and its description."""
        found = self.page.locator(".map a").evaluate_all(
            """links => links.map((a) => [a.closest("tr").cells[0].textContent,
              a.closest("table").rows[0].cells[a.parentElement.cellIndex].textContent, a.classList[1], a.ariaLabel])"""
        )
        return {(row, column): (paint, label.replace("\N{MINUS SIGN}", "-")) for row, column, paint, label in found}

    def assert_map_is_the_csv(self, latest):
        """Every module cell has the file's error, and every figure in the file has its cell."""
        with (latest / "module_types_by_parallel.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        for prefix in ("activation", "forward_peak"):
            cells = self.visit(f"view=map&quantity={prefix}_bytes").cells()
            shown = {key for key in cells if key[0] != "All settings"}
            shown -= {key for key in cells if key[1] in ("Peak", "Step-1 peak", "Resident")}
            for row in rows:
                name = text.module_name(row["module_type"])
                key = row["parallel"], "whole model" if (name, prefix) == ("loss", "forward_peak") else name
                if int(row[f"{prefix}_estimated"] or 0) or int(row[f"{prefix}_measured"] or 0):
                    error = text.percent(float(row[f"{prefix}_error"])).replace("twin only", "estimate only")
                    assert f": {error}, " in cells[key][1], key
                    shown.remove(key)
            assert shown == set()


@pytest.fixture
def show(screens, run_cli, tmp_path):
    """Writes and opens the dashboard. Any console message, dialog or further request fails the test."""

    def open_page(fragment="", *, phone=False, reports=tmp_path / "reports"):
        assert run_cli("dashboard", "--reports", reports).exit_code == 0
        screen = screens[phone]
        screen.page.goto("about:blank")
        screen.page.goto(f"{(reports / 'dashboard.html').as_uri()}#{fragment}")
        return screen

    yield open_page
    trouble = [each for screen in screens for each in screen.trouble]
    for screen in screens:
        screen.trouble.clear()
    assert trouble == []
