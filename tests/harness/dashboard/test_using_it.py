"""Links, Back, the keyboard and a phone."""

import pytest

LONG = "gpt3_moe_mcore_te_tp2_pp2_ep4_etp1_no_mtp_no_a2a_ovlp_fine_grained_offloading"
CONTENT = "h2, table, .chosen"
VIEWS = ["overview", "map", "scatter", "cases", "factors", "changes&search=llama", "case&id=trace/llama-big"]


@pytest.fixture(autouse=True)
def history(night, result, mlp):
    """On the second night, the second layer of llama-big keeps 30 MiB more than estimated."""
    night(result(LONG, {"peak_bytes": 11 * 2**30}, evidence="recorded", gpu="a100"))
    for kept, megatron in ((300, "0.19.2"), (330, "0.21.0")):
        stack = {"evidence": "trace", "versions": {"megatron": megatron}}
        night(
            result("llama-big", mlp(kept), model="llama", ranks=(0, 1), **stack),
            result("llama-small", model="llama", ranks=(0, 1), **stack),
            result("qwen", gpu="b200", **stack),
        )


def focused(screen):
    return screen.page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent")


def tab_to(screen, words):
    for _ in range(60):
        screen.page.keyboard.press("Tab")
        if words in focused(screen):
            return screen
    pytest.fail(f"Tab does not reach {words}")


def test_a_cell_leads_to_its_cases_and_on_to_the_layer_and_each_step_has_its_link(show):
    screen = show()
    seen = []
    for step in ("#tabs >> text=Map", ".map tr:has-text('DP2') .fails", ".name", ".tree >> text=norm"):
        seen.append((screen.click(step).page.url, screen.words(CONTENT)))
        if step == ".name":
            assert screen.words(".tree .chosen").startswith("mlp MLP The check of MLP activations: -9.091%, past")
            assert screen.words(".tree .chosen").endswith("100.0 MiB 130.0 MiB -23.1% 0 +30.0 MiB")
            assert "module=decoder.layers.1.mlp" in screen.page.url
            assert screen.in_view(".tree .chosen")
    assert "2 cases: MLP activations under DP2" in seen[1][1]
    for url, words in reversed(seen):
        assert (screen.page.url, screen.words(CONTENT)) == (url, words)
        screen.back()
    assert screen.words("h1")
    for url, words in seen[1:]:
        screen.page.goto("about:blank")
        screen.page.goto(url)
        assert screen.words(CONTENT) == words
    assert screen.in_view(".tree .chosen")


def test_a_link_finds_a_layer_among_folded_ones_and_a_stale_link_says_so(show):
    screen = show("view=case&id=trace/qwen&module=decoder.layers.1")
    assert screen.words(".tree .chosen").startswith("0-2 (each of 3) TransformerLayer")
    assert "no case trace/gone" in screen.visit("view=case&id=trace/gone").words("#view")
    assert screen.visit("view=constructor").words("h1")
    screen.visit("view=cases&model=gone")
    assert (screen.page.input_value("#model"), screen.words("h2")) == ("gone", "0 cases")


def test_filters_narrow_each_other_and_agree_with_the_data_after_back(show):
    screen = show("view=cases")
    page = screen.page
    page.select_option("#gpu", "h100")
    assert page.locator("#model option").all_text_contents() == ["All", "llama"]
    page.locator("#search").press_sequentially("SMALL dp2")
    assert screen.all(".name") == ["llama-small"]
    assert screen.click("#tabs >> text=Map").page.locator(".map .fails").count() == 0
    page.goto("about:blank")
    screen.back().back()
    assert (page.input_value("#gpu"), page.input_value("#search")) == ("h100", "SMALL dp2")
    assert screen.all(".name") == ["llama-small"]
    assert screen.back().all(".name") == ["llama-big", "llama-small"]
    assert page.input_value("#search") == ""
    assert len(screen.click("#clear").all(".name")) == 4


def test_the_keyboard_reaches_everything_and_keeps_its_place(show):
    screen = show()
    tab_to(screen, "Map").press("Enter")
    assert focused(screen) == "Error by parallel setting and module type"
    assert focused(tab_to(screen, "forward peak").press("Enter")) == "forward peak"
    screen.press("Shift+Tab", "Enter")
    tab_to(screen, "All settings, peak").press("ArrowDown", *["ArrowRight"] * 3)
    assert screen.words(".readout").startswith("DP2, MLP activations: -9.091%")
    cell = focused(screen)
    assert focused(screen.press("Enter").back()) == cell
    screen.press("Enter")
    assert focused(tab_to(screen, "llama-big").press("Tab")) == "llama-small"
    assert focused(screen.press("Shift+Tab", "Enter")) == "mlp"
    tab_to(screen, "Children of 2").press("Space")
    assert focused(screen) == "Children of 2"
    assert screen.page.locator(":focus").get_attribute("aria-expanded") == "false"

    screen.visit("view=factors&evidence=trace&gpu=h100")
    assert focused(tab_to(screen, "Resident").press("Enter")) == "Resident"
    assert screen.words("#trend h3").startswith("Resident")
    tab_to(screen, "The factor in each run").press("ArrowLeft")
    assert screen.words(".readout").startswith("2001-01-02 00:00: 1.0000. 2 cases")

    tab_to(screen.visit("view=scatter"), "Estimate against measurement.").press("ArrowRight", "Home", "Enter")
    assert screen.words("h2").startswith(LONG)


def test_on_a_phone_nothing_lies_off_screen_and_a_swipe_scrolls(show):
    screen = show(phone=True)
    page = screen.page
    assert screen.in_view(".answers")
    for view in [*VIEWS, f"case&id=imported/a100/{LONG}"]:
        screen.visit(f"view={view}")
        outside = page.evaluate(
            """() => {
              for (const fold of document.querySelectorAll("details")) fold.open = true;
              return [...document.querySelectorAll("header *, main :not(svg *)")]
                .filter((each) => each.getBoundingClientRect().right > 390).map((each) => each.outerHTML.slice(0, 80));
            }"""
        )
        assert outside == [], view

    screen.visit("view=map")
    for selector in ("summary:has-text('DP2')", "details[open] a.fails", ".name"):
        page.locator(selector).first.tap()
        screen.settled()
    assert screen.in_view(".tree .chosen")
    assert "-23.1%" in screen.words(".tree .chosen")

    screen.visit("view=scatter&gpu=b200")
    page.locator(".chart").first.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    top, span = (page.evaluate(each) for each in ("scrollY", "document.querySelector('.chart').layout.xaxis.range"))
    touch = page.context.new_cdp_session(page)
    for kind, y in (("touchStart", 400), ("touchMove", 360), ("touchMove", 300), ("touchEnd", None)):
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}] if y else []})
    page.wait_for_function("top => scrollY > top", arg=top)
    assert page.evaluate("document.querySelector('.chart').layout.xaxis.range") == span


@pytest.mark.parametrize("phone", [False, True])
def test_a_click_on_a_point_opens_its_case_and_a_tap_describes_it(show, phone):
    screen = show("view=factors&evidence=trace" if phone else "view=scatter", phone=phone)
    point = screen.page.locator(".chart").first.locator(".point").nth(0 if phone else -1)
    point.evaluate("point => point.scrollIntoView({block: 'center'})")
    box = point.bounding_box()
    place = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    if phone:
        screen.page.touchscreen.tap(*place)
        screen.page.locator(".readout", has_text="2001-01-02").wait_for()
    else:
        screen.page.mouse.click(*place)
        screen.page.locator("h2", has_text=LONG).wait_for()
