"""`memtwin import` on PyTorch's memory snapshots, here built by hand in the form that torch documents."""

import json
import pickle

import pytest

MIB = 2**20
SITE = "/home/ada/venv/site-packages/"


def frames(*places):
    inner = {"filename": "CUDACachingAllocator.cpp", "line": 0, "name": "malloc"}
    return [inner, *({"filename": SITE + file, "line": 7, "name": name} for file, name in places)]


MLP = frames(
    ("transformer_engine/pytorch/module/linear.py", "forward"), ("megatron/core/transformer/mlp.py", "forward")
)
ATTENTION = frames(("torch/nn/functional.py", "dropout"), ("megatron/core/transformer/attention.py", "forward"))
WEIGHTS = frames(("megatron/core/transformer/mlp.py", "__init__"))
ADAM = frames(("transformer_engine/pytorch/optimizers/fused_adam.py", "step"))


def event(action, address, mebibytes, stack=()):
    return {"action": action, "addr": address * 2**30, "size": int(mebibytes * MIB), "stream": 0, "frames": list(stack)}


def release(address, mebibytes):
    return [event("free_requested", address, mebibytes), event("free_completed", address, mebibytes)]


def snapshot(events, held):
    segments = [
        {"device": 1, "address": address * 2**30, "total_size": 128 * MIB}
        | {"blocks": [{"size": size * MIB, "requested_size": size * MIB, "state": "active_allocated", "frames": stack}]}
        for address, size, stack in held
    ]
    return pickle.dumps({"segments": segments, "device_traces": [[], events]})


STEP = [
    *release(9, 5),
    event("alloc", 2, 30, MLP),
    event("segment_alloc", 3, 64),
    event("alloc", 3, 20 - 100 / MIB, ATTENTION),
    *release(2, 30),
    event("alloc", 2, 10),
    *release(3, 20 - 100 / MIB),
    event("segment_free", 3, 64),
]
HELD = [(1, 100, WEIGHTS), (2, 10, [])]


def test_the_peak_is_attributed_to_modules(run_cli, write):
    path = write(snapshot(STEP, HELD), "snapshot.pickle")
    found = json.loads(run_cli("import", path, "--json", "--rank", 3).stdout)
    (rank,) = found["ranks"]
    assert (rank["rank"], rank["peak_bytes"], rank["reserved_peak_bytes"]) == (3, 150 * MIB, 320 * MIB)
    assert rank["peak_at"] == {"phase": "forward", "module": "self_attention"}
    assert found["peak_by_module"] == {"mlp (weights)": 100 * MIB, "mlp": 30 * MIB, "self_attention": 20 * MIB}
    assert rank["peak_lines"][2] == {"line": "megatron/core/transformer/attention.py:7", "bytes": 20 * MIB}
    assert "ada" not in json.dumps(found)
    assert "30.0  mlp" in run_cli("import", path).stdout


def test_what_was_allocated_before_the_history_counts(run_cli, write):
    events = [event("alloc", 2, 10), *release(9, 500)]
    assert (
        json.loads(run_cli("import", write(snapshot(events, HELD)), "--json").stdout)["ranks"][0]["peak_bytes"]
        == 610 * MIB
    )


@pytest.mark.parametrize(
    ("more", "figure"), [([], "first_step_peak_bytes"), ([event("alloc", 5, 1, MLP)], "peak_bytes")]
)
def test_a_history_that_ends_as_adam_makes_its_state_is_of_step_one(run_cli, write, more, figure):
    path = write(snapshot([*STEP, event("alloc", 4, 8, ADAM), *more], [*HELD, (4, 8, ADAM)]))
    (rank,) = json.loads(run_cli("import", path, "--json").stdout)["ranks"]
    assert {name for name in rank if name.endswith("peak_bytes")} - {"reserved_peak_bytes"} == {figure}


def test_a_pickle_that_would_run_code_is_refused(run_cli, write, tmp_path):
    class Folder:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    result = run_cli("import", write(pickle.dumps({"segments": [Folder()]})))
    assert (result.exit_code, (tmp_path / "made").exists()) == (2, False)
    assert "plain data only" in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (snapshot(STEP, HELD)[:-40], "not a whole memory snapshot"),
        (b"", "not a whole memory snapshot"),
        (snapshot([], HELD), "--record-memory-history"),
        (pickle.dumps([1, 2]), "not a snapshot"),
        (snapshot([{"action": "alloc"}], HELD), "not a snapshot"),
    ],
    ids=range(5),
)
def test_a_bad_snapshot_is_refused_with_the_cause(run_cli, write, content, message):
    result = run_cli("import", write(content, "snapshot.pickle"))
    assert (result.exit_code, message in result.stderr) == (2, True)
