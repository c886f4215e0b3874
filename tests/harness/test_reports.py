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


def test_the_largest_error_leads_every_table_although_it_passes(sides, profile, case_file, tmp_path):
    peaks = {4: 10.001, 5: 9.98, 6: 10.01}
    sides.estimate = lambda job: profile("twin", peak_bytes=round(peaks[job.settings.num_layers] * 1024 * MIB))
    selective = {"--recompute-granularity": "selective", "--bf16": False, "--fp16": True}
    variants = {"a": {}, "b": {"--num-layers": 5, **selective}, "c": {"--num-layers": 6, "--bf16": False}}
    path = case_file(WORLD_SIZE=2, VARIANTS={name: {"MODEL_ARGS": flags} for name, flags in variants.items()})
    run = validate(read_cases(path), "trace")
    write_reports([(run, summarize(run))], out := tmp_path / "out")
    for table in ("cases", "ranks"):
        assert [row["case"] for row in rows(out / f"{table}.csv")] == ["tiny-b", "tiny-c", "tiny-a"]
    assert float(rows(out / "cases.csv")[0]["worst_error"]) == pytest.approx(-0.002)
    settings = [(row["parallel"], row["precision"]) for row in rows(out / "parallel.csv")]
    assert settings == [("DP2 selective recompute", "fp16"), ("DP2", "fp32 bf16")]
    columns = ["tp", "pp", "cp", "ep", "dp", "recompute", "precision"]
    for table in ("cases", "checks", "ranks", "parallel"):
        assert [rows(out / f"{table}.csv")[0][name] for name in columns] == [*"11112", "selective", "fp16"]
    first_table = (out / "report.md").read_text().split("\n## ")[1]
    assert first_table.startswith("The largest errors")
    assert "| -0.200% | peak | tiny-b | 0.25% |" in first_table


def test_the_loss_is_called_the_loss(write, sides, profile):
    own = {"": {"activation_bytes": 50 * MIB}}
    sides.estimate = lambda job: profile("twin", modules=own)
    folder = write()
    assert rows(folder / "module_types.csv")[0]["module_type"] == "loss"
    assert [path.name for path in folder.iterdir() if "GPTModel" in path.read_text()] == ["results.json"]
    table, _ = module_report(profile("twin", modules=own))
    assert (table.rows[-1]["Module"], table.rows[-1]["Kept MiB"]) == (" loss", "50.0")


@pytest.mark.parametrize(
    ("flags", "held"),
    [
        ("--global-batch-size 16", [4, 3, 2, 1]),
        ("--global-batch-size 2", [2, 2, 2, 1]),
        # Megatron warms up with 2 * (stages after this one) + (chunks - 1) * stages passes, and then runs one more.
        ("--global-batch-size 16 --num-layers-per-virtual-pipeline-stage 3", [5.5, 4.5, 3.5, 2.5]),
    ],
)
def test_each_stage_says_how_many_micro_batches_it_holds(run_cli, flags, held):
    flags = f"--num-layers 24 --pipeline-model-parallel-size 4 {flags}".split()
    ranks = json.loads(run_cli("estimate", "gpt2-124m", "--json", "--", *flags).stdout)["ranks"]
    assert [rank["micro_batches_in_flight"] for rank in ranks] == held
    assert "In flight: the micro-batches" in run_cli("estimate", "gpt2-124m", "--", *flags).stdout
