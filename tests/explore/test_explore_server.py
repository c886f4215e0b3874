"""The server of `memtwin explore`, and its answers."""

import json
import re
import shlex
import signal
import subprocess
import sys
from http.client import HTTPConnection

import pytest
from click.testing import CliRunner

from memtwin import estimate, judge, load_job
from memtwin.cli import main
from memtwin.explore.answers import Explorer
from memtwin.explore.controls import CONTROLS
from memtwin.explore.server import MAX_REQUEST_BYTES
from memtwin.inputs.models import MODELS
from memtwin.megatron.readers.source import read_source
from memtwin.megatron.twin.course import course

JSON = {"Content-Type": "application/json"}
SMALL = "--num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length 64 --max-position-embeddings 64"
SMALL += " --micro-batch-size 1 --vocab-size 128"


def request(port, method, path, body=None, headers=JSON):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(method, path, body, headers)
    with connection.getresponse() as response:
        return response.status, response.read()


@pytest.fixture
def ask(server):
    def ask(question, **state):
        status, body = request(server.server_port, "POST", f"/{question}", json.dumps(state))
        assert status == 200
        return json.loads(body)

    return ask


def test_the_command_serves_its_job_until_it_is_interrupted(tmp_path):
    (tmp_path / "job.sh").write_text(f"torchrun --nproc-per-node 4 pretrain_gpt.py {SMALL}")
    command = [sys.executable, "-m", "memtwin", "explore", "job.sh", "--no-browser", "--", "--bf16"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", process.stdout.readline())[1])
            state = json.loads(request(port, "POST", "/start", "{}")[1])["state"]
            answer = json.loads(request(port, "POST", "/verdict", json.dumps(state))[1])
        finally:
            process.send_signal(signal.SIGINT)
    assert (state["precision"], answer["gpus"], process.returncode) == ("BF16", "4 x h100", 0)
    assert answer["peak"] == estimate(load_job(tmp_path / "job.sh", flags=["--bf16"])).highest_peak_bytes


def test_a_port_in_use_is_bad_input(server):
    result = CliRunner().invoke(main, ["explore", "--no-browser", "--port", str(server.server_port)])
    assert (result.exit_code, f"--port {server.server_port}" in result.stderr) == (2, True)


def test_it_listens_on_loopback_only(server):
    assert server.socket.getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status"),
    [
        ("GET", "/", None, {}, 200),
        ("GET", "/", None, {"Host": "localhost:9999"}, 200),
        ("GET", "/", None, {"Host": "other.example"}, 403),
        ("GET", "/", None, {"Host": "127.0.0.1.other.example"}, 403),
        ("POST", "/start", "{}", JSON | {"Host": "other.example"}, 403),
        ("POST", "/start", "{}", JSON | {"Origin": "http://other.example"}, 403),
        ("POST", "/start", "{}", {"Content-Type": "text/plain"}, 415),
        ("POST", "/start", None, JSON | {"Content-Length": str(MAX_REQUEST_BYTES + 1)}, 413),
        ("POST", "/start", None, JSON | {"Content-Length": "-1"}, 411),
        ("POST", "/verdict", '{"tp": 2}', JSON, 400),
        ("POST", "/verdict", "[" * 5000, JSON, 400),
        ("POST", "/_job", "{}", JSON, 404),
        ("GET", "/server.py", None, {}, 404),
        ("GET", "/../version.py", None, {}, 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_the_pages_own_requests_are_answered(server, method, path, body, headers, status):
    assert request(server.server_port, method, path, body, headers)[0] == status


def test_a_request_opens_no_file_that_it_names(ask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("private.sh", "llama3-8b"):
        (tmp_path / name).write_text(f"ARGS='{SMALL}'\npython pretrain_gpt.py $ARGS\n")
    (tmp_path / "private").mkdir()
    (tmp_path / "private/config.json").write_text('{"model_type": "gpt2"}')
    script, folder, opened = str(tmp_path / "private.sh"), str(tmp_path / "private"), []
    # A hook cannot be removed, so it looks only for this test's files.
    own = re.compile(rf"^(private|llama3-8b$|{re.escape(str(tmp_path))})")
    sys.addaudithook(lambda event, args: event == "open" and own.match(str(args[0])) and opened.append(args[0]))
    texts = [script, "private.sh", f"source {script}\npython pretrain_gpt.py $ARGS"]
    texts += [f"python pretrain_gpt.py $(cat {script})", f"megatron sft --model {folder}"]
    states = [{"model": "pasted", "text": text} for text in texts] + [{"model": script}, {"model": "given"}]
    assert [state for state in states if "refusal" not in ask("verdict", **state)] == []
    flags = f"--yaml-cfg {script} --tokenizer-model {folder} --load {folder}"
    for state in ({"model": "llama3-8b", "flags": flags}, {"model": "pasted", "text": "llama3-8b"}):
        ask("verdict", **state)
    assert opened == []
    load_job(script)
    assert opened


@pytest.mark.parametrize(
    ("state", "control"),
    [
        ({"tp": "3"}, "tp"),
        ({"seq": "long"}, "seq"),
        ({"gpus": "1.5"}, "gpus"),
        ({"memory": "nan"}, "memory"),
        ({"gpu": "tpu"}, "gpu"),
        ({"precision": "MXFP8"}, "precision"),
        ({"precision": "FP7"}, "precision"),
        ({"flags": "--swiglu 'open"}, "flags"),
        ({"flags": "--num-query-groups 5"}, "flags"),
        ({"model": "pasted", "text": "Dear all,"}, "text"),
    ],
)
def test_a_refusal_names_its_control(ask, state, control):
    assert ask("verdict", **{"model": "llama3-8b"} | state)["controls"][0] == control


def test_every_choice_reaches_the_job_and_overrides_its_source(ask):
    text = f"python pretrain_gpt.py {SMALL} --bf16 --recompute-activations"
    for control in CONTROLS:
        for choice in control.options:
            state = {"model": "pasted", "text": text, "gpu": "b200", "gpus": "4", "tp": "2", control.name: choice}
            if control.name == "state":
                state["sharding"] = "Optimizer"
            answer = ask("verdict", **state)
            assert (answer.get("refusal") or answer["values"][control.name]) == choice


@pytest.mark.parametrize("model", ["llama3.2-3b", "deepseek-v2-lite"])
def test_a_layout_or_a_saving_that_is_picked_gives_its_figures(ask, model):
    state = {"model": model, "gpus": "4", "pp": "1", "recompute": "Selective", "flags": "--num-layers 4"}
    before, rows = ask("verdict", **state), ask("layouts", **state)["rows"]
    assert len(rows) > 3
    for row in rows:
        picked = ask("verdict", **row["state"])
        assert (picked["verdict"], f"{picked['peak'] / 2**30:.2f}") == ("fits", row["cells"]["Peak"])
        assert row["state"]["tp"] == row["cells"]["TP"]
        pasted = load_job(flags=shlex.split(picked["all_flags"]), world_size=4)
        assert judge(pasted).highest.allocated == picked["peak"]
    savings = ask("advice", **state)["savings"]
    assert (
        [before["peak"] - ask("verdict", **each["state"])["peak"] for each in savings]
        == [each["saving_bytes"] for each in savings]
        != []
    )


@pytest.mark.parametrize(("flags", "chunks"), [("", 1), ("--num-virtual-stages-per-pipeline-rank 2", 2)])
def test_the_course_of_a_step_has_the_stages_peak_and_its_micro_batches_in_flight(flags, chunks):
    job = load_job("llama3-8b", flags=f"--pipeline-model-parallel-size 4 {flags}".split())
    for rank in estimate(job).ranks:
        phases = [stretch.phase for stretch in course(job, rank.stage)]
        assert max(stretch.peak for stretch in course(job, rank.stage)) == rank.peak_bytes
        assert phases.index("backward") / chunks == rank.micro_batches_in_flight
        assert phases.count("forward") == phases.count("backward") == 8 * chunks


def test_a_request_cannot_have_ms_swift_open_a_model(tmp_path):
    for name in ("named", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(MODELS["gpt2-124m"]))
    (script := tmp_path / "job.sh").write_text("megatron sft --model named --max_length 64")
    page = Explorer("job.sh", read_source(script), [])
    assert page.answer("verdict", {"model": "given", "flags": "--max_length 128"})["values"]["seq"] == "128"
    assert "not looked up" in page.answer("verdict", {"model": "given", "flags": "--model other"})["refusal"]
