"""The dashboard in headless Chromium."""

import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from memtwin.profile import RankProfile
from memtwin.validation.run import CaseResult

GIB = 2**30
SCRIPT = "</script><script>alert(1)</script><img src=x onerror=alert(2)>"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if not path and not os.environ.get("CI"):
        pytest.skip("needs chromium on the path")
    assert path, "CI must run the browser tests"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu"], chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def show(browser, run_cli, tmp_path):
    """Opens the history's dashboard. Any console message, dialog or further request fails the test."""
    page, trouble = browser.new_page(offline=True), []
    page.set_default_timeout(120_000)  # CI shares its cores with the trace.
    address = (tmp_path / "reports/dashboard.html").as_uri()
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url == address or trouble.append(request.url))

    def open_page():
        assert run_cli("dashboard").exit_code == 0
        page.goto(address)
        return page

    yield open_page
    page.close()
    assert trouble == []


def words(page, selector):
    return " ".join(" ".join(page.locator(selector).all_inner_texts()).split())


def traces(page, chart):
    return {trace.get("name"): trace for trace in page.locator(chart).evaluate("chart => chart.data")}


def test_one_run_fills_every_panel(show, night, result):
    night(result(ranks=(0, 1), evidence="trace"))
    page = show()
    assert words(page, "main > :first-child h1") == "Gate passed"
    assert "not a GPU measurement" in words(page, "#gate")
    for panel in ("#filters", "#trends", "#heat", "#case"):
        assert words(page, f"{panel} .evidence") == "TRACE"
    assert traces(page, "#trend-chart")["factor"]["y"] == [1]
    assert page.locator("#scatter-chart .point").count() == 2
    assert "Stage 1, rank 1 peak 10.00 GiB 10.00 GiB 0" in words(page, ".stages")
    assert page.locator(".bar [title='optimizer: 3.00 GiB']").count() == 4
    assert "0-2 (each of 3) TransformerLayer 100.0 MiB 100.0 MiB 0 mlp MLP" in words(page, ".modules")
    page.get_by_role("button", name="0-2 (each of 3)").click()
    assert "mlp" not in words(page, ".modules")


def test_a_regression_leads_from_the_banner_to_its_module(show, night, result, mlp):
    for kept, megatron in ((300, "0.19.2"), (300, "0.19.2"), (330, "0.21.0")):
        versions = {"megatron": megatron}
        night(*(result(name, mlp(kept + more), versions=versions) for more, name in enumerate("abc")))
    page = show()
    banner = words(page, "#gate")
    assert banner.startswith("Gate failed")
    for part in (
        "3 cases where the real",
        "0 cases where the twin",
        "megatron 0.19.2 → 0.21.0",
        "MLP activations real",
    ):
        assert part in banner

    assert "MLP: activations" in words(page, "#trend-title")
    trend = traces(page, "#trend-chart")
    assert trend["factor"]["y"] == pytest.approx([301 / 300, 301 / 300, 331 / 300], abs=1e-6)
    assert trend["factor"]["error_y"]["array"] == pytest.approx([1 / 300] * 3, abs=1e-6)
    assert trend["regression here"]["x"] == [2]
    assert page.locator("#trend-chart .annotation").text_content() == "megatron 0.19.2 → 0.21.0"
    assert "megatron 0.19.2 → 0.21.0" in words(page, ".change")

    page.locator("#case-list .name", has_text="a").click()
    assert words(page, "#heat .fails") == "\N{MINUS SIGN}9.6"
    page.locator("#heat .fails").click()
    assert words(page, "#case h3") == "c past tolerance"
    assert "mlp MLP 100.0 MiB 132.0 MiB \N{MINUS SIGN}32.0 MiB 0 +30.0 MiB" in words(page, ".modules .differs")


def test_the_banner_is_the_gates_and_an_accepted_baseline_gives_the_tree(show, run_cli, night, result, mlp):
    night(result())
    run_cli("gate", "--accept")
    for _ in range(2):
        night(result(both=mlp(330)))
    page = show()
    assert words(page, "h1") == "Gate failed"
    assert "(accepted)" in words(page, "#gate")
    assert "mlp MLP 130.0 MiB 130.0 MiB 0 +30.0 MiB +30.0 MiB" in words(page, ".modules .differs")
    page.locator("#trend-list tr", has_text="MLP").filter(has_text="activations").click()
    assert traces(page, "#trend-chart")["regression here"]["x"] == [1]


def test_filters_reach_every_panel(show, night, result):
    record = result("log", evidence="recorded", gpu="a100")
    night(replace(record, measured=replace(record.measured, ranks=[RankProfile(0, first_step_peak_bytes=8 * GIB)])))
    night(result("on-b200", {"peak_bytes": round(10.05 * GIB)}, gpu="b200", model="llama"))
    night(result("llama-1", evidence="trace", model="llama"), result("qwen-1", evidence="trace", model="qwen"))
    page = show()

    def shown(**filters):
        for name in ("evidence", "gpu", "model"):
            page.select_option(f"#{name}", filters.get(name, ""))
        return (
            sorted(words(page, "#case-list .name").split()),
            words(page, "#heat h3 .evidence").lower(),
            page.locator("#scatter-chart .scatterlayer .point").count(),
            words(page, "#trend-setups button"),
        )

    everything = ["llama-1", "log", "on-b200", "qwen-1"]
    assert shown() == (everything, "trace cuda recorded", 3, "trace, h100 cuda, b200 recorded, a100")
    assert shown(gpu="b200") == (["on-b200"], "cuda", 1, "cuda, b200")
    assert traces(page, "#trend-chart")["factor"]["y"] == [pytest.approx(1.005)]
    assert shown(model="qwen") == (["qwen-1"], "trace", 1, "trace, h100")
    assert shown(evidence="recorded") == (["log"], "recorded", 0, "recorded, a100")
    assert "step-1 peak 8.00 GiB 8.00 GiB" in words(page, ".stages")
    assert shown(evidence="cuda", model="qwen") == ([], "", 0, "")
    assert "No case matches" in words(page, "#case")


def test_names_stay_text(show, night, result, mlp):
    rows = {"modules": {"decoder.layers.0.mlp": {"type": SCRIPT}}}
    night(result("<script>", both=rows, model=SCRIPT), result(SCRIPT), hour=0)
    versions = {"torch": "<b>2</b>"}
    night(
        result("<script>", both=rows, model=SCRIPT, versions=versions),
        result(SCRIPT, mlp(400), versions=versions),
        hour=1,
    )
    page = show()
    assert page.locator("#case-list .name").all_inner_texts() == [SCRIPT, "<script>"]
    assert SCRIPT in words(page, "#heat tbody th")
    assert page.locator("#trend-chart .annotation").text_content() == "torch 2.11.0 → <b>2</b>"
    page.select_option("#model", SCRIPT)
    page.evaluate("Plotly.Fx.hover('scatter-chart', [{curveNumber: 1, pointNumber: 0}])")
    assert page.locator("#scatter-chart .hovertext").text_content().startswith("<script>, rank 0")
    page.locator("#gate [data-case]").first.click()
    assert words(page, "#case h3").startswith(SCRIPT)
    assert (page.locator("script").count(), page.locator("img").count()) == (3, 0)


def test_a_run_that_measured_nothing_and_a_damaged_file_are_shown(show, night, result):
    damaged = night(result())
    damaged.write_bytes(b"")
    night(CaseResult(result().case, error="It ran past the time limit."))
    page = show()
    assert words(page, "h1") == "Gate failed"
    assert damaged.name in words(page, "#gate .warning")
    assert "It ran past the time limit." in words(page, "#case")


def test_a_skipped_case_shows_its_reason_and_is_no_pass(show, night, result):
    night(result("ran"), CaseResult(result("mxfp8").case, skipped="It needs a Blackwell GPU."))
    page = show()
    assert "1 of 2 cases within tolerance; 1 skipped" in words(page, "#gate .headline")
    assert words(page, "#case-list .tag") == "skipped pass"
    assert "It needs a Blackwell GPU." in words(page, "#case")
