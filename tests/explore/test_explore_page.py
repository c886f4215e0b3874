"""The page of `memtwin explore` in headless Chromium."""

import os
import shlex
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from memtwin import judge, load_job

DESKTOP = {"viewport": {"width": 1280, "height": 800}, "permissions": ["clipboard-read", "clipboard-write"]}
PHONE = {"viewport": {"width": 360, "height": 720}, "is_mobile": True, "has_touch": True}
MARKUP = "<img/src=x/onerror=alert(1)>"
# Few layers keep the searches that follow each change short.
START = "#model=llama3-8b&gpu=h100&gpus=4&seq=8192&tp=2&flags=--num-layers+4"

expect.set_options(timeout=30_000)  # CI shares its cores with the trace.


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
def visit(browser, server):
    """Any console message, dialog or request to another address fails the test."""
    pages, trouble = [], []

    def visit(fragment=START, screen=DESKTOP):
        pages.append(page := browser.new_page(**screen))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(server.address) or trouble.append(request.url))
        page.goto(server.address + fragment)
        return page

    yield visit
    for page in pages:
        page.close()
    assert trouble == []


def peak(flags="", layers=4, gpus=4):
    words = f"--seq-length 8192 --tensor-model-parallel-size 2 --num-layers {layers} {flags}".split()
    return judge(load_job("llama3-8b", flags=words, world_size=gpus)).highest.allocated / 2**30


def shows(page, size):
    expect(page.locator("#jump")).to_contain_text(f"peak {size:.2f} GiB")


def test_it_starts_from_the_commands_job_and_shows_every_part(visit):
    page = visit("")
    shows(page, size := peak(layers=32, gpus=8))
    expect(page.get_by_label("Tensor (TP)")).to_have_value("2")
    expect(page.locator("h1")).to_have_text("Fits on 8 x h100")
    expect(page.locator("#stages .stage")).to_contain_text([f"{size:.2f} GiB"])
    expect(page.locator("svg text.peak")).to_have_text(f"Peak {size:.2f} GiB")
    expect(page.locator("#advice")).to_contain_text("The largest sequence length that fits is")
    expect(page.locator("#layouts tbody tr")).to_have_count(10)
    inner = page.locator("#modules td", has_text="linear_qkv")
    expect(inner).to_be_hidden()
    page.get_by_role("button", name="self_attention").press("Enter")
    expect(inner).to_be_visible()


def test_the_address_holds_the_state_and_back_undoes_one_edit(visit):
    page = visit()
    page.locator("[name=recompute]").select_option("Full")
    full = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    page.get_by_label("Micro-batch").press_sequentially("12")
    shows(page, peak(f"{full} --micro-batch-size 12"))
    page.reload()
    shows(page, peak(f"{full} --micro-batch-size 12"))
    page.go_back()
    shows(page, peak(full))
    expect(page.get_by_label("Micro-batch")).to_have_value("")
    page.go_back()
    shows(page, peak())


def test_a_refusal_stands_beside_its_control_and_loses_nothing(visit):
    page = visit()
    shows(page, peak())
    page.get_by_label("Context (CP)").fill("3")
    expect(page.locator("label:has([name=cp]) + #refusal")).to_contain_text("--context-parallel-size 3")
    expect(page.get_by_label("Context (CP)")).to_have_attribute("aria-invalid", "true")
    expect(page.get_by_label("Sequence length")).to_have_value("8192")
    expect(page.locator("#figures")).to_contain_text(f"{peak():.2f}")
    page.get_by_label("Context (CP)").fill("2")
    shows(page, peak("--context-parallel-size 2"))
    expect(page.locator("#refusal")).to_be_hidden()


def test_by_keyboard_a_state_is_pinned_changed_compared_and_copied(visit):
    page = visit()
    shows(page, peak())
    page.get_by_role("button", name="Pin to compare").press("Enter")
    page.get_by_label("Tensor (TP)").focus()
    for key in ("Tab", "ArrowUp"):
        page.keyboard.press(key)
    size = peak("--pipeline-model-parallel-size 2")
    shows(page, size)
    page.reload()
    expect(page.locator("#differences tr", has_text="Peak")).to_contain_text(f"{peak():.2f}{size:.2f}")
    expect(page.locator("#differences tr", has_text="--pipeline-model-parallel-size")).to_contain_text("not set2")
    page.locator("#stage-0").press("Enter")
    expect(page.locator("#course")).to_contain_text("Stage 0")
    expect(page.locator("#stage-0")).to_be_focused()
    page.get_by_role("button", name="Copy", exact=True).press("Enter")
    expect(page.locator("#copied")).to_have_text("Copied")
    copied = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert judge(load_job("llama3-8b", flags=copied, world_size=4)).highest.allocated / 2**30 == size
    page.get_by_role("button", name="Swap").press("Enter")
    shows(page, peak())


def test_on_a_phone_a_layout_is_picked_and_nothing_is_wider_than_the_screen(visit):
    page = visit(screen=PHONE)
    row = page.locator("#layouts tbody tr").nth(2)
    size = float(row.locator("[data-label=Peak]").inner_text(timeout=60_000))
    row.get_by_role("link").tap()
    shows(page, size)
    expect(row).to_have_class("chosen")
    page.get_by_role("button", name="Pin to compare").tap()
    expect(page.locator("#differences table")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_pasted_text_stays_text(visit):
    page = visit("#model=gpt2-124m&gpu=h100")
    page.locator("[name=model]").select_option("pasted")
    job = "--num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length 64 --max-position-embeddings 64"
    job = f"python pretrain_gpt.py {job} --vocab-size 128 --micro-batch-size"
    page.get_by_label("A script").fill(f"{job} '{MARKUP}'")
    expect(page.locator("#refusal")).to_contain_text(MARKUP)
    page.get_by_label("A script").fill(f"{job} 1")
    page.get_by_label("Other flags").fill(f"--wandb-project '{MARKUP}'")
    expect(page.locator("#flags")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


def test_a_pasted_job_keeps_nothing_of_the_one_before(visit):
    page = visit()
    page.locator("[name=model]").select_option("pasted")
    for gpus in (3, 5):
        page.get_by_label("A script").fill(
            f"NPROC_PER_NODE={gpus} megatron sft --model gpt2-124m --global_batch_size 15"
        )
        expect(page.locator("h1")).to_contain_text(f"on {gpus} x h100")
        page.locator("[name=gpus]").fill("1")


def test_on_a_phone_a_long_module_path_stays_in_its_card(visit):
    note = visit(f"{START}+--vocab-size+128&lora=8", PHONE).locator("#course > p")
    expect(note).to_contain_text("decoder.layers")
    assert note.evaluate("note => note.scrollWidth <= note.clientWidth")
