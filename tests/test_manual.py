"""The manual against the product: its examples run and print what they show, and its links lead somewhere."""

import doctest
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from memtwin.gpus import GPUS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
LENIENCE = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
NEEDS_PROBE = re.compile(r"memtwin\.measure\(|\$ memtwin (measure|validate)(?!.*(--probe recorded|--list|--help))")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text(page):
    return page.read_text("utf-8")


def tokens(page):
    return MarkdownIt().enable("table").parse(text(page))


def examples(language):
    return [
        pytest.param(
            token.content,
            id=f"{page.name}:{token.map[0] + 1}",
            marks=[pytest.mark.probe] if NEEDS_PROBE.search(token.content) else [],
        )
        for page in PAGES
        for token in tokens(page)
        if token.info == language
    ]


@pytest.fixture(autouse=True)
def plain_shell(monkeypatch, tmp_path):
    """An empty folder, a wide terminal, and none of the variables that a job takes from the shell."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    for name in list(os.environ):
        if re.match(r"NVTE_|PYTORCH_.*ALLOC_CONF|.*CUBLAS_WORKSPACE|FORCE_COLOR", name):
            monkeypatch.delenv(name)


def run(program, *arguments):
    folder = {"memtwin": Path.cwd(), "pytest": ROOT}[program]
    command = [sys.executable, "-m", program, *arguments]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")


def shows(shown, printed):
    """`...` stands for any text, and spacing does not count."""
    parts = [re.escape(" ".join(part.split())) for part in shown.split("...")]
    return re.fullmatch(".*".join(parts), " ".join(printed.split())) is not None


@each_page
def test_a_page_begins_with_an_example(page):
    landmarks = (token for token in tokens(page) if token.info in ("console", "pycon") or token.tag == "h2")
    assert next(landmarks).type == "fence", "Put a console or pycon block before the first section."


@pytest.mark.parametrize("example", examples("console"))
def test_commands_print_what_is_shown(example):
    assert example.startswith("$ ")
    for step in re.split(r"^\$ ", example, flags=re.MULTILINE)[1:]:
        command, shown = re.split(r"(?<!\\)\n", step, maxsplit=1)
        program, *arguments = shlex.split(command.replace("\\\n", ""), comments=True)
        if program == "cat":
            Path(*arguments).write_text(shown, "utf-8")
            continue
        outcome = run(program, *arguments)
        assert outcome.returncode == (2 if shown.startswith("Error:") else 0), outcome.stdout
        assert shows(shown, outcome.stdout), f"$ {command}\n{outcome.stdout}"


@pytest.mark.parametrize("example", examples("pycon"))
def test_python_prints_what_is_shown(example):
    session = doctest.DocTestParser().get_doctest(example, {}, "the manual", None, 0)
    outcome = doctest.DocTestRunner(verbose=False, optionflags=LENIENCE).run(session)
    assert outcome.attempted and not outcome.failed


def test_a_changed_figure_is_noticed():
    assert shows("...\nPeak  47.80\n...\n", "Job\nPeak 47.80\n")
    assert not shows("...\nPeak  47.80\n...\n", "Job\nPeak 47.81\n")


def anchors(page):
    """As GitHub makes them from headings."""
    parsed = tokens(page)
    titles = [parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    targets = [child.attrs.get("href") or child.attrs.get("src") for child in inline]
    return [target for target in targets if target and "://" not in target]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "reports/README.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} - set(links(ROOT / "README.md")) == set()


def test_the_code_names_only_pages_that_exist():
    patterns = ("harness/**/*.py", "tests/**/*.py", "examples/*", ".github/workflows/*", "noxfile.py")
    assert [
        (str(file.relative_to(ROOT)), name)
        for pattern in patterns
        for file in ROOT.glob(pattern)
        for name in re.findall(r"docs/([\w-]+\.md)", text(file))
        if not (DOCS / name).exists()
    ] == []


def test_the_reference_has_every_command_and_option():
    reference = text(DOCS / "reference.md")
    commands = re.findall(r"^  (\w+) ", run("memtwin", "--help").stdout.partition("Commands:")[2], re.MULTILINE)
    assert "estimate" in commands
    for command in commands:
        assert f"| `{command}" in reference
        options = re.findall(r"^  (--[\w-]+)", run("memtwin", command, "--help").stdout, re.MULTILINE)
        assert [option for option in options if not re.search(f"`{option}[ `]", reference)] == [], command


def test_the_table_of_gpus_is_current():
    listed = dict(re.findall(r"`([\w-]+)` \(([\d.]+)\)", text(DOCS / "jobs.md")))
    assert listed == {gpu.name: f"{gpu.memory_bytes / 2**30:.1f}" for gpu in GPUS.values()}


def test_the_table_of_features_is_current():
    made = runpy.run_path(str(DOCS / "make_features.py"))["page"]()
    table = re.compile(r"^\| Feature \|.*\n(?:\|.*\n)+", re.MULTILINE)
    assert table.search(text(DOCS / "features.md"))[0] == table.search(made)[0]
