"""`memtwin import` on TensorBoard events and on Megatron-LM's test cases."""

import json
from pathlib import Path

import pytest
from sample_logs import ARGUMENTS, FLAGS

from memtwin.history.imported import Given, import_recording
from memtwin.recorded.find import find_recordings

RECORDED = Path(__file__).parents[3] / "shared" / "recorded"
needs_recorded = pytest.mark.skipif(not RECORDED.is_dir(), reason="needs the recorded runs in ../shared/recorded")

MIB = 2**20
ALLOCATED = {1: 700 * MIB, 5: 701 * MIB, 10: 701 * MIB}
PEAKS = {1: 900 * MIB, 5: 1000 * MIB, 10: 1001 * MIB}
EXPECTED = {"rank": 15, "resident_bytes": 701 * MIB, "first_step_peak_bytes": 900 * MIB, "peak_bytes": 1000 * MIB}
CONFIG = "MODEL_ARGS:\n" + "".join(
    f"  --{name}: {value or 'true'}\n"
    for name, _, value in (flag.strip().partition(" ") for flag in FLAGS.split("--")[1:])
)


@pytest.fixture
def events(tmp_path):
    """Written by torch's own writer, as Megatron writes them."""
    tensorboard = pytest.importorskip("torch.utils.tensorboard")

    def write(arguments, prefix="", unit=1, **options):
        with tensorboard.SummaryWriter(tmp_path / "tb") as writer:
            for name, value in arguments.items():
                writer.add_text(name, str(value), global_step=0)
            for step in PEAKS:
                writer.add_scalar("lm loss", 10.5, step)
                for name, series in (("mem-allocated-", ALLOCATED), ("mem-max-allocated-", PEAKS)):
                    tag = f"{prefix}{name}{'bytes' if unit == 1 else 'gigabytes'}"
                    writer.add_scalar(tag, series[step] / unit, step, walltime=1772359200, **options)
        return next((tmp_path / "tb").iterdir())

    return write


def answer(run_cli, *arguments):
    result = run_cli("import", "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("options", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
def test_events_give_the_last_ranks_figures_and_the_job(run_cli, events, tmp_path, options):
    events(ARGUMENTS | {"padded_vocab_size": 50432}, **options)
    found = answer(run_cli, "tb", "--out", "reports")
    assert found["ranks"] == [EXPECTED | {"stage": 1}]
    assert found["estimate"]["ranks"][0]["parameters"] == 59651072
    assert len(list(tmp_path.glob("reports/history/20260301T*"))) == 1


def test_events_without_arguments(run_cli, events):
    events({})
    assert "Add --world-size" in run_cli("import", "tb").stderr
    assert answer(run_cli, "tb", "--world-size", 16)["ranks"] == [EXPECTED]
    assert "Nothing is stored" in run_cli("import", "tb", "--world-size", 16, "--out", "reports").stderr
    assert "estimate" in answer(run_cli, "tb", "--world-size", 16, "--", *FLAGS.split())


def test_bridges_events(run_cli, events):
    (rank,) = answer(run_cli, events({}, "memory/", 1e9), "--rank", 0)["ranks"]
    assert (rank["rank"], rank["peak_bytes"]) == (0, pytest.approx(1000 * MIB, rel=1e-6))


def test_an_event_file_that_is_cut_off_or_damaged(run_cli, events):
    path = events({})
    content = path.read_bytes()
    path.write_bytes(content[:-9])
    found = answer(run_cli, path, "--world-size", 16)
    assert (found["ranks"], "cut off" in found["warnings"][-1]) == ([EXPECTED], True)
    path.write_bytes(content[:-6] + bytes([content[-6] ^ 1]) + content[-5:])
    assert "is damaged" in run_cli("import", path, "--world-size", 16).stderr


def write_case(write, folder, listed=False, gpu="h100"):
    def metric(series):
        values = [*series.values(), "nan"] if listed else series | {15: "nan"}
        return {"start_step": 0 if listed else 1, "end_step": 15, "step_interval": 5, "values": values}

    write(CONFIG, f"{folder}/model_config.yaml")
    golden = {"mem-allocated-bytes": metric(ALLOCATED), "mem-max-allocated-bytes": metric(PEAKS)}
    return write(json.dumps(golden), f"{folder}/golden_values_dev_dgx_{gpu}.json")


@pytest.mark.parametrize("listed", [False, True])
def test_a_test_case(run_cli, write, listed):
    write_case(write, "case", listed, "a100")
    found = answer(run_cli, "case", "--world-size", 16)
    assert (found["name"], found["gpu"], found["ranks"]) == ("case", "a100", [EXPECTED | {"stage": 1}])
    assert "Add --world-size" in run_cli("import", "case").stderr


def test_a_tree_passes_over_what_it_cannot_read(run_cli, write, tmp_path):
    for folder, gpu in (("gpt/a", "h100"), ("gpt/a", "gb200"), ("moe/b", "h100")):
        write_case(write, f"tree/{folder}", gpu=gpu)
    write_case(write, "tree/cut").write_text('{"mem-')
    result = run_cli("import", "tree", "--world-size", 16, "--out", "reports")
    assert (result.exit_code, "3 runs" in result.stdout) == (0, True)
    assert "cut/golden_values_dev_dgx_h100.json, line 1 is not valid JSON" in result.stderr
    assert len(list(tmp_path.glob("reports/history/*"))) == 2


@needs_recorded
def test_every_recorded_test_case_gives_the_figures_of_the_index():
    runs = [run for run in json.loads((RECORDED / "index.json").read_text()) if "date" in run]
    assert len(runs) > 300
    for run in runs:
        (recording,) = find_recordings(RECORDED / "runs" / run["id"], [])
        measured = import_recording(recording, Given(world_size=run["world_size"])).measured
        found, (expected,) = measured.ranks[0].to_dict(), run["ranks"]
        names = ("rank", "resident_bytes", "first_step_peak_bytes", "peak_bytes")
        assert [found.get(name) for name in names] == [expected.get(name) for name in names], run["id"]
        assert measured.gpu == run["gpu"]


def test_the_vocabulary_option_does_not_replace_a_stated_one(run_cli, write):
    write_case(write, "case")
    own, option, flag = (
        answer(run_cli, "case", "--world-size", 16, *more)
        for more in ([], ["--vocab-size", 999], ["--", "--vocab-size", 999])
    )
    assert own["estimate"]["ranks"] == option["estimate"]["ranks"] != flag["estimate"]["ranks"]
    assert any("states its own vocabulary" in warning for warning in option["warnings"])
