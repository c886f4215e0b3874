import csv
import json
import os
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from memtwin.errors import InputError
from memtwin.profile import Profile
from memtwin.report import terminal
from memtwin.report.files import write_reports
from memtwin.report.modules import module_report
from memtwin.text import Table
from memtwin.validation.cases import read_cases
from memtwin.validation.run import validate
from memtwin.validation.summary import summarize

MIB = 2**20
TABLES = ["checks", "ranks", "module_types", "parallel", "module_types_by_parallel"]


@pytest.fixture
def write(sides, case_file, tmp_path):
    def write(name="tiny"):
        run = validate([replace(case, name=name) for case in read_cases(case_file())], "trace")
        write_reports([(run, summarize(run))], tmp_path / "out")
        return tmp_path / "out"

    return write


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_json_holds_both_sides_in_full(write, profile):
    stored = json.loads((write() / "results.json").read_text())
    assert (stored["schema"], stored["evidence"], stored["passed"]) == (1, "trace", True)
    (case,) = stored["cases"]
    assert case["job"]["MODEL_ARGS"]["--num-layers"] == ["4"]
    assert Profile.from_dict(case["measured"]).to_dict() == profile("trace").to_dict()
    assert Profile.from_dict(case["estimate"]).to_dict() == profile("twin").to_dict()


def test_every_file_names_the_evidence_and_the_wrong_module_type(write, sides, profile):
    sides.estimate = lambda job: profile("twin", modules={"decoder.layers.1.mlp": {"activation_bytes": 70 * MIB}})
    folder = write()
    for table in TABLES:
        first = rows(folder / f"{table}.csv")[0]
        assert (first["evidence"], first["passed"]) == ("trace", "False")
        assert "MLP" in first.values()
        assert "-0.1" in first.values()
    report = (folder / "report.md").read_text()
    assert "not a GPU measurement" in report
    assert "MLP: activation_bytes -10.0%, 270.0 MiB against 300.0 MiB, most in decoder.layers.1.mlp" in report
    assert "| MLP | -10.0% FAIL |" in report
    assert json.loads((folder / "results.json").read_text())["cases"][0]["failures"][0]["module_type"] == "MLP"


def test_a_cases_name_stays_text(write):
    name = "=1+1 | <script> *a* _b_ [c](d) `e` \\"
    folder = write(name)
    assert rows(folder / "ranks.csv")[0]["case"] == f"'{name}"
    page = MarkdownIt().enable("table").render((folder / "report.md").read_text())
    assert ">=1+1 | &lt;script&gt; *a* _b_ [c](d) `e` \\</td>" in page


def test_a_failed_write_leaves_the_old_files_whole(write, monkeypatch):
    folder = write()
    before = {path: path.read_bytes() for path in folder.iterdir()}

    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(InputError, match="No space"):
        write("another")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_module_tree_folds_only_like_layers_and_like_ranks(profile):
    table, _ = module_report(profile("twin", (0, 8), modules={"decoder.layers.2.mlp": {"activation_bytes": MIB}}))
    assert table.title == "Modules of rank 0, rank 8"
    assert [(row["Module"], row["Kept MiB"]) for row in table.rows] == [
        ("GPTModel", "201.0"),
        (" decoder", "201.0"),
        ("  layers.0-1 (x2) TransformerLayer", "100.0"),
        ("   mlp MLP", "100.0"),
        ("   norm Norm", "0.0"),
        ("  layers.2 TransformerLayer", "1.0"),
        ("   mlp MLP", "1.0"),
        ("   norm Norm", "0.0"),
    ]


@pytest.mark.parametrize("columns", [40, 80])
def test_a_narrow_table_wraps_its_words_and_never_its_figures(monkeypatch, capsys, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    change = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    terminal.show([Table("Savings", [{"Saves GiB": "1,234.56", "Change": change}], left=["Change"])])
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= columns
    assert " ".join(lines[4:]).split() == ["1,234.56", *change.split()]
