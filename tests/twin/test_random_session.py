"""The session of random jobs, with the twin itself in the trace's place and an error planted in it."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import random_jobs
import random_session

from memtwin import MemtwinError, estimate
from memtwin.validation.cases import find_cases

pytestmark = pytest.mark.skipif(not find_spec("megatron"), reason="needs the versions of an installed Megatron")


class Planted:
    """Takes a tenth more than the twin where a job has both SwiGLU and tensor parallelism."""

    def __init__(self, *_, **__):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def measure(self, job, ranks):
        profile = estimate(job, ranks)
        (rank,) = profile.ranks
        extra = rank.peak_bytes // 10 if job.settings.swiglu and job.parallel.tensor > 1 else 0
        return replace(profile, evidence="trace", ranks=[replace(rank, peak_bytes=rank.peak_bytes + extra)])


def test_a_miss_is_shrunk_to_the_fewest_flags_and_written_as_a_case(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(random_session, "Prober", Planted)
    monkeypatch.setattr(random_jobs, "REFUSED_SHARE", 0)
    assert random_session.main(["--seed", "0", "--jobs", "12", "--shrink", "1", "--out", str(tmp_path)]) == 1
    assert "Drawing 12 jobs from seed 0." in capsys.readouterr().out
    (case,) = find_cases([str(tmp_path)])
    sizes = {*random_jobs.REQUIRED, "--global-batch-size", "--max-position-embeddings"}
    assert case.job().flags.keys() - sizes == {"--swiglu", "--tensor-model-parallel-size"}


def test_a_refusal_counts_only_if_megatron_shares_it():
    class Refusing(Planted):
        def measure(self, job, ranks):
            raise MemtwinError("no")

    fine = random_jobs.by_name(
        "--num-layers 1 --hidden-size 512 --num-attention-heads 8 --vocab-size 999 --seq-length 64 --micro-batch-size 1"
    )
    refused = fine | {"--overlap-param-gather": ""}
    assert random_session.Judge(Refusing()).judge(refused, 0).kind == "refused"
    assert list(random_session.Judge(Refusing()).judge(fine, 0).details) == ["only Megatron refuses"]
    assert list(random_session.Judge(Planted()).judge(refused, 0).details) == ["only the twin refuses"]
