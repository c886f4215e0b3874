"""The DeepSpeed twin against training steps of the real engine."""

from collections import Counter
from importlib.metadata import version

import pytest

from memtwin import compare, estimate
from memtwin.errors import ProbeError
from memtwin.probes import Prober
from memtwin.probes.targets import DEEPSPEED

pytestmark = pytest.mark.deepspeed

BF16 = {"bf16": {"enabled": True}}
SMALL = {"stage3_param_persistence_threshold": 1000}
UNEVEN = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}
CASES = {
    "plan-gloo": {"model": {"tie_word_embeddings": True}, "flags": "--check-loss"},
    "mixtral-gloo": {"family": "mixtral", "tensor": {"preset_model": "mixtral"}, "flags": "--check-loss"},
    "bloom-checkpointing": {
        "family": "bloom",
        "tensor": {"preset_model": "bloom"},
        "flags": "--gradient-checkpointing",
    },
    "qwen2-zero1": {"family": "qwen2", "zero": {"stage": 1}, "world_size": 64, "rank": 37, **BF16},
    "zero2-eager": {"zero": {"stage": 2}, "world_size": 4, "flags": "--attn-implementation eager", **BF16},
    "zero3": {"zero": {"stage": 3, **SMALL}, "world_size": 4, "needs_newest": True, **BF16},
    "uneven": {"model": UNEVEN, "tensor": {"tp": {"tp_grain_size": 64}}, "needs_newest": True, **BF16},
}


@pytest.fixture(scope="module")
def prober():
    with Prober("cpu", time_limit=120, target=DEEPSPEED) as prober:
        yield prober


@pytest.fixture
def job(deepspeed_job):
    """Makes a job for the installed versions."""
    stack = " ".join(f"--{package}-version {version(package)}" for package in ("deepspeed", "transformers"))
    return lambda flags="", **options: deepspeed_job(flags=f"{stack} {flags}", **options)


def kept_by_type(rank):
    kept = Counter()
    for row in rank.modules:
        kept[row.type] += row.activation_bytes
    return dict(kept)


@pytest.mark.parametrize("name", CASES)
def test_the_twin_meets_its_bars(prober, job, name):
    options = dict(CASES[name])
    ranks, needs_newest = [options.pop("rank", 1)], options.pop("needs_newest", False)
    case = job(**options)
    estimated = estimate(case, ranks)
    if needs_newest and case.older:
        assert any("Upstream failure" in warning for warning in estimated.warnings)
        with pytest.raises(ProbeError, match="Upstream failure"):
            prober.measure(case, ranks)
        return
    measured = prober.measure(case, ranks)
    assert (measured.system, measured.evidence) == ("deepspeed", "cpu")
    assert compare(estimated, measured).failures == []
    # These models are so small that `compare` would let any difference in bytes pass.
    (twin,), (real,) = estimated.ranks, measured.ranks
    assert twin.resident_bytes == pytest.approx(real.resident_bytes, rel=0.005)
    assert twin.peak_bytes == pytest.approx(real.peak_bytes, rel=0.1 if case.zero.stage == 3 else 0.05)
    # Where experts run one by one, each tensor's rounding to 512 bytes depends on the routing.
    rounding = 8 * 1024 if "mixtral" in name and not case.model.transformers_5 else 0
    assert kept_by_type(twin) == pytest.approx(kept_by_type(real), rel=0.02, abs=rounding)
    assert twin.phase_peak_bytes == real.phase_peak_bytes


@pytest.mark.parametrize("stage", [0, 3])
def test_the_hybrid_engines_relayout(prober, job, stage):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    options = {"family": "gpt_neox", "tensor": {"autotp_size": 1}, "hybrid_engine": {"enabled": True}, **BF16}
    case = job(zero=zero, world_size=2, **options)
    assert estimate(case).ranks[0].phase_peak_bytes == prober.measure(case).ranks[0].phase_peak_bytes


def test_a_sharding_that_changes_the_loss_is_an_upstream_failure(prober, job):
    # BLOOM keeps each head's Q, K and V together, so cutting the weight in thirds deals out the wrong rows.
    with pytest.raises(ProbeError, match=r"Upstream failure.*changes the loss"):
        wrong = {"family": "bloom", "model": {"initializer_range": 0.2}, "tensor": {"preset_model": "chatglm"}}
        prober.measure(job(flags="--check-loss", **wrong), [0])
