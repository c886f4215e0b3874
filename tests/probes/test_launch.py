"""What a launch of two real ranks comes to when one of them stops early."""

import json

import pytest

from memtwin import Profile
from memtwin.errors import CannotRunHere, ProbeError
from memtwin.probes import launch
from memtwin.profile import RankProfile

pytestmark = pytest.mark.probe


@pytest.fixture
def after_peer(monkeypatch):
    """Rank 1 has stopped with a message, and rank 0 then fails in NCCL."""
    store = pytest.importorskip("torch.distributed").HashStore()
    monkeypatch.setattr(launch, "_store", lambda: store)
    for name, value in {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)

    def share(message):
        store.set("job/first", "1")
        store.set("job/result/1", json.dumps(message))
        return launch.share("job", ProbeError("NCCL error: remote process exited"), 5, real_ranks=True)

    return share


def test_running_out_of_memory_is_the_result_and_not_the_others_errors(after_peer):
    ran_out = Profile("cuda", "h100", (RankProfile(1, out_of_memory_in_step=2),), {})
    (profile,) = after_peer({"profiles": [ran_out.to_dict()]})
    assert profile.ranks == ran_out.ranks
    assert "1 of 2 ranks have no figures" in profile.warnings[0]


def test_the_first_error_is_the_cause(after_peer):
    with pytest.raises(CannotRunHere, match="no DeepEP"):
        after_peer({"error": "no DeepEP", "kind": "CannotRunHere"})
