"""`memtwin import` on training logs, and what it stores."""

import json
import zipfile
from io import StringIO

import pytest
from sample_logs import FLAGS, HEAD, LOG, SAVED_FORMS, VOCABULARY, cut_everywhere, dump, prefixed, report, step

from memtwin.megatron.readers.log import Report, read_runs

MIB = 2**20
RANKS = [
    {"rank": 0, "stage": 0, "parameters": 59650048, "resident_bytes": 725.25 * MIB}
    | {"first_step_peak_bytes": 11250.5 * MIB, "peak_bytes": 11364.5 * MIB, "reserved_peak_bytes": 12100 * MIB},
    {"rank": 8, "stage": 1, "parameters": 59651072, "resident_bytes": 730.75 * MIB}
    | {"first_step_peak_bytes": 12110.25 * MIB, "peak_bytes": 12224.25 * MIB, "reserved_peak_bytes": 13400 * MIB},
]


@pytest.fixture
def imported(run_cli, write):
    def run(text, *options):
        result = run_cli("import", write(text, "train.log"), "--json", *options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run


def peaks(answer):
    return [(rank.get("first_step_peak_bytes"), rank.get("peak_bytes")) for rank in answer["ranks"]]


@pytest.mark.parametrize("form", [str, *SAVED_FORMS.values()], ids=["clean", *SAVED_FORMS])
def test_a_log_gives_each_ranks_figures(imported, form):
    answer = imported(form(LOG))
    if form is SAVED_FORMS["double spaces"]:
        assert [rank["peak_bytes"] for rank in answer["ranks"]] == [rank["peak_bytes"] for rank in RANKS]
    else:
        assert (answer["evidence"], answer["ranks"]) == ("recorded", RANKS)
    assert [rank["parameters"] for rank in answer["estimate"]["ranks"]] == [59650048, 59651072]


def test_wherever_srun_cuts_a_report_its_figures_are_the_same():
    count = " > number of parameters on (tensor, pipeline) model parallel rank (0, 1): 59650048\n"
    for at, text in cut_everywhere(count + report(12, 100, 725.25, 11250.5, 13236)):
        run = read_runs(StringIO(text.replace("\n", "\n1: 77\n") + "0: 2026-03-01 done\n"), "log")[-1]
        assert run.reports == {12: {100: Report(725.25 * MIB, 11250.5 * MIB, 13236 * MIB)}}, at
        assert run.parameters == {(0, 1): 59650048}, at


def test_a_report_that_is_cut_off_anywhere_gives_no_wrong_figure():
    line = report(0, 1, 725.25, 11250.5, 13236)
    for at in range(len(line)):
        for found in read_runs(StringIO(line[:at]), "log")[-1].reports.values():
            assert found[1] in (Report(725.25 * MIB, 11250.5 * MIB, reserved) for reserved in (None, 13236 * MIB))


def test_reports_glued_on_one_line_in_the_old_format(imported):
    glued = "".join(report(rank, 10, 700, 9000 + rank, 13236).replace(".00", ".0").strip() for rank in (8, 1, 0))
    answer = imported(HEAD + step(10) + glued + "\n\n\n")
    assert peaks(answer) == [(None, 9000 * MIB), (None, 9001 * MIB), (None, 9008 * MIB)]
    assert {rank["reserved_peak_bytes"] for rank in answer["ranks"]} == {13236 * MIB}


def test_reports_around_checkpoints_are_not_steps(imported):
    saving = report(0, 1, 9000, 30000, 31000).replace("after 1 iterations", "before save_checkpoint for iteration 1")
    assert imported(LOG.replace(step(2), saving + step(2)))["ranks"] == RANKS


def test_a_step_one_figure_meets_the_step_one_estimate(run_cli, write):
    result = run_cli("import", write(HEAD + step(1) + report(0, 1, 555, 6735.5, 7000)))
    assert "Step-1 peak 6,735.5 6,735.5" in " ".join(result.stdout.split())
    assert " Peak " not in result.stdout
    assert "ends before step 2" in result.stdout


@pytest.mark.parametrize(("no_load_optim", "expected"), [(None, (None, 900 * MIB)), (True, (900 * MIB, 950 * MIB))])
def test_a_resumed_run_has_its_optimizer_state_from_the_start(imported, no_load_optim, expected):
    loaded = "  successfully loaded checkpoint from /ckpt [ t 1/2, p 1/2 ] at iteration 14000\n"
    steps = step(14001) + report(0, 14001, 700, 900, 1000) + step(14002) + report(0, 14002, 700, 950, 1000)
    assert peaks(imported(dump(no_load_optim=no_load_optim) + VOCABULARY + loaded + steps)) == [expected]


def test_steps_that_fp16_skipped_are_not_compared(imported):
    text = dump(bf16=False, fp16=True) + VOCABULARY
    text += "".join(step(number, skipped=1) + report(0, number, 400, 900, 1000) for number in (1, 2))
    assert peaks(imported(text)) == [(None, None)]
    assert "loss scaling skipped" in imported(text)["warnings"][-1]
    text += step(3) + report(0, 3, 700, 900, 1000) + step(4) + report(0, 4, 700, 1200, 1300)
    assert peaks(imported(text)) == [(None, 1200 * MIB)]


def test_later_growth_is_a_finding(imported):
    answer = imported(LOG + report(0, 500, 725.25, 12500.95, 13000))
    assert answer["ranks"] == RANKS
    assert "rose by 10.0% from iteration 2 to 500" in answer["warnings"][-1]


@pytest.mark.parametrize(("steps", "expected"), [(1, 2), (20_000, 20_001)])
def test_running_out_of_memory(imported, steps, expected):
    text = HEAD + report(0, 1, 700, 900, 1000) + "".join(map(step, range(1, steps + 1))) + "NCCL INFO\n" * 300_000
    answer = imported(text + "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n")
    assert [(rank["rank"], rank.get("out_of_memory_in_step")) for rank in answer["ranks"]] == [(0, None), (1, expected)]


def test_bridge_counts_in_decimal_gigabytes(imported):
    line = (
        "[Rank 0] (after 2 iterations) memory (GB) | mem-allocated-gigabytes: 12.5 | mem-active-gigabytes: 13.0 | "
        "mem-max-allocated-gigabytes: 45.123 | mem-max-reserved-gigabytes: 46.0 | mem-alloc-retires: 0\n"
    )
    (rank,) = imported(prefixed(line.replace("45.1", "45.1\n"), "0: "), "--world-size", 16, "--", *FLAGS.split())[
        "ranks"
    ]
    assert (rank["resident_bytes"], rank["peak_bytes"], rank["reserved_peak_bytes"]) == (12.5e9, 45123e6, 46e9)


def test_several_runs_stay_apart(imported):
    answer = imported(LOG + dump(micro_batch_size=8) + VOCABULARY + report(0, 1, 700, 900, 1000) + dump())
    assert [run["name"] for run in answer["runs"]] == ["train-run1", "train-run2"]
    assert (answer["runs"][0]["ranks"], peaks(answer)) == (RANKS, [(900 * MIB, None)])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (HEAD, [], "no whole `[Rank 0] (after 1 iterations) memory` line"),
        (HEAD + report(0, 1, 700, 900, 1000)[:-60], [], "cut off or garbled"),
        (report(0, 1, 700, 900, 1000), [], "no argument dump"),
        (LOG.replace(VOCABULARY, ""), [], "Add --vocab-size"),
        (LOG, ["--world-size", 4], "has a rank 8"),
        (LOG + LOG, ["--name", "x"], "--name can name only one"),
        (LOG, ["--out", "job.txt/reports"], "Cannot write job.txt/reports"),
    ],
    ids=range(7),
)
def test_what_is_missing_is_named(run_cli, write, text, options, message):
    result = run_cli("import", write(text), *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_what_is_stored_holds_no_path_and_no_secret(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("NVTE_FROM_THIS_SHELL", "1")
    text = LOG.replace(dump(), dump(te_precision_config_file="secret.yaml", save="/home/ada/out"))
    flags = ["--load", "/home/ada/in", "--wandb-project", "secret", "--secret-of-a-fork", "hunter2"]
    imported(text * 2, "--out", "reports", "--date", "2026-03-01", "--", *flags)
    (file,) = tmp_path.glob("reports/history/20260301*")
    with zipfile.ZipFile(file) as archive:
        content = "".join(archive.read(name).decode() for name in archive.namelist())
    assert '"--hidden-size":["1024"]' in content
    assert str(round(11364.5 * MIB)) in content
    assert [word for word in ("/home", "secret", "hunter2", "NVTE_FROM", str(tmp_path)) if word in content] == []


def test_a_report_just_after_the_error_of_another_rank_is_read(imported):
    error = "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
    answer = imported(HEAD + "NCCL INFO\n" * 3000 + error + report(0, 1, 700, 900, 1000) + "NCCL INFO\n" * 3000)
    assert [rank.get("first_step_peak_bytes") for rank in answer["ranks"]] == [900 * 2**20, None]
