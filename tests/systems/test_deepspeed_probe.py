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
TIED = {"tie_word_embeddings": True}
LARGE_BUCKET = {"reduce_bucket_size": 400_000}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ALONE = {"tensor": {"autotp_size": 1}, "world_size": 4, **BF16}
ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
CASES = {
    "plan-gloo": {"model": TIED, "flags": "--check-loss"},
    "mixtral-gloo": {"family": "mixtral", "tensor": {"preset_model": "mixtral"}, "flags": "--check-loss"},
    "bloom-checkpointing": {
        "family": "bloom",
        "tensor": {"preset_model": "bloom"},
        "flags": "--gradient-checkpointing",
    },
    "qwen2-zero1": {"family": "qwen2", "zero": {"stage": 1}, "world_size": 64, "rank": 37, **BF16},
    "zero2-eager": {"zero": {"stage": 2}, "world_size": 4, "flags": "--attn-implementation eager", **BF16},
    "zero3": {"zero": {"stage": 3, **SMALL}, "world_size": 4, **BF16},
    "uneven": {"model": UNEVEN, "tensor": {"tp": {"tp_grain_size": 64}}, **BF16},
    "gpt2-adam": {"family": "gpt2", **ALONE, **ADAM},
    "falcon-zero2": {
        **{"family": "falcon", "model": {"new_decoder_architecture": True, "num_kv_heads": 2}, **ALONE},
        "zero": {"stage": 2, "round_robin_gradients": True, **LARGE_BUCKET},
    },
    "zero2-fp32-communication": {
        **{"model": TIED, "zero": {"stage": 2, **LARGE_BUCKET}, **ALONE},
        **{"communication_data_type": "fp32", "gradient_accumulation_steps": 4},
    },
    "zero2-fp32-gradients": {"zero": {"stage": 2, **LARGE_BUCKET}, "data_types": {"grad_accum_dtype": "fp32"}, **ALONE},
    "zero2-offload": {"zero": {"stage": 2, **OFFLOAD}, "gradient_accumulation_steps": 2, "rank": 3, **ALONE, **ADAM},
    "zero3-offload": {"zero": {"stage": 3, **SMALL, **OFFLOAD, "offload_param": {"device": "cpu"}}, **ALONE},
    "unfused-adam": {"flags": "--optim adamw_torch", **ALONE},
    "gpt2-autotp": {"family": "gpt2"},
    "falcon-autotp": {"family": "falcon"},
    "removed-key": {"amp": {"enabled": False}, **ALONE},
}
"""Where the twin warns of an upstream failure, the real package must fail, and elsewhere it must run."""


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
    ranks = [options.pop("rank", 1)]
    case = job(**options)
    estimated = estimate(case, ranks)
    if any("Upstream failure" in warning for warning in estimated.warnings):
        with pytest.raises(ProbeError, match="Upstream failure"):
            prober.measure(case, ranks)
        return
    measured = prober.measure(case, ranks)
    assert (measured.system, measured.evidence) == ("deepspeed", "cpu")
    assert compare(estimated, measured).failures == []
    # These models are so small that `compare` would let any difference in bytes pass.
    (twin,), (real,) = estimated.ranks, measured.ranks
    assert twin.resident_bytes == pytest.approx(real.resident_bytes, rel=0.005)
    assert twin.peak_bytes == pytest.approx(real.peak_bytes, rel=0.1 if case.zero.stage == 3 else 0.02, abs=16 * 1024)
    assert (twin.host_bytes or 0) == pytest.approx(real.host_bytes or 0, rel=0.005)
    # Where experts run one by one, each tensor's rounding to 512 bytes depends on the routing.
    rounding = 8 * 1024 if "mixtral" in name and not case.model.transformers_5 else 0
    assert kept_by_type(twin) == pytest.approx(kept_by_type(real), rel=0.02, abs=rounding)
    assert twin.phase_peak_bytes == real.phase_peak_bytes


@pytest.mark.parametrize("zero", [{"stage": 2, **OFFLOAD, "reduce_bucket_size": 4_000_000}, {"stage": 3, **SMALL}])
def test_zeros_buckets_and_gathered_weights_are_no_activations(prober, job, zero):
    case = job(zero=zero, flags="--seq-length 64", **ALONE)
    (twin,), (real,) = estimate(case).ranks, prober.measure(case).ranks
    assert real.at_peak == pytest.approx(twin.at_peak, abs=0.03 * real.peak_bytes)


@pytest.mark.parametrize("stage", [0, 3])
def test_the_hybrid_engines_relayout(prober, job, stage):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    options = {"family": "gpt_neox", "tensor": {"autotp_size": 1}, "hybrid_engine": {"enabled": True}, **BF16}
    case = job(zero=zero, world_size=2, **options)
    if stage == 3 and case.deepspeed < (0, 19):
        with pytest.raises(ProbeError, match="Upstream failure"):
            prober.measure(case)
        return
    estimated, measured = estimate(case), prober.measure(case)
    assert estimated.ranks[0].phase_peak_bytes == measured.ranks[0].phase_peak_bytes
    assert estimated.ranks[0].resident_bytes == pytest.approx(measured.ranks[0].resident_bytes, rel=0.005)
    assert any("deepspeed.initialize fails: 'GPTNeoXAttention'" in warning for warning in measured.warnings)
    assert any("deepspeed.initialize fails with the hybrid engine" in warning for warning in estimated.warnings)


def test_a_sharding_that_changes_the_loss_is_an_upstream_failure(prober, job):
    # BLOOM keeps each head's Q, K and V together, so cutting the weight in thirds deals out the wrong rows.
    with pytest.raises(ProbeError, match=r"Upstream failure.*changes the loss"):
        wrong = {"family": "bloom", "model": {"initializer_range": 0.2}, "tensor": {"preset_model": "chatglm"}}
        prober.measure(job(flags="--check-loss", **wrong), [0])
