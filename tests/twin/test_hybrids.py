"""Hybrid patterns: what they mean for a job, and the folding of layers whose kinds alternate."""

import random

import pytest

from memtwin import estimate
from memtwin.errors import InputError
from memtwin.megatron.twin.layout import stages_of
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.gpt import Trees
from memtwin.megatron.twin.step.pipeline import run_chunk
from memtwin.tape.autograd import Tape
from memtwin.tape.folding import FoldingTape

EXPERTS = "--num-experts 4 --disable-bias-linear --swiglu --position-embedding-type none"
FULL = "--recompute-granularity full --recompute-method"


@pytest.mark.parametrize(
    "more", ["", f"{FULL} uniform --recompute-num-layers 1", f"{FULL} uniform --recompute-num-layers 3"]
)
def test_folded_stretches_give_what_running_every_layer_gives(small_job, more):
    for seed in range(12):
        rng = random.Random(seed)
        pattern = "".join(rng.choices(["ME", "ME", "ME", "M*E", "M", "G-"], k=10))
        job = small_job(f"--hybrid-layer-pattern {pattern} {EXPERTS} {more}")
        trees, ((chunk, _),) = Trees(Model.of(job, 0)), stages_of(job)[0]
        folded, plain = (run_chunk(tape, trees, chunk, defers=False) for tape in (FoldingTape({}), Tape()))
        assert (folded.forward, folded.backward.peak, folded.in_flight) == (
            plain.forward,
            plain.backward.peak,
            plain.in_flight,
        ), pattern


def test_a_pattern_gives_the_layers_the_stages_and_the_mtp_depths(small_job):
    flags = f"--hybrid-layer-pattern M-|M*E|M|ME/*E/*E {EXPERTS} --pipeline-model-parallel-size 2 --global-batch-size 4"
    job = small_job(flags)
    assert (job.settings.num_layers, job.layers, job.settings.mtp_num_layers) == (8, ((2, 1), (3, 2)), 2)
    types = {row.path: row.type for row in estimate(job).ranks[1].modules if row.chunk == 1}
    assert types["decoder.layers.0.mixer"] == "MambaMixer"
    assert types["mtp.layers.1.mtp_model_layer.layers.1.mlp"] == "MoELayer"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("M*E", "E layers .* need --num-experts"),
        ("M*/M/*", "same layers for each MTP depth"),
        ("M|*|M --pipeline-model-parallel-size 2", "3 parts"),
        ("M* --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1", r"Put a \| in the pattern"),
        ("M* --tensor-model-parallel-size 4 --mamba-num-groups 2", "--mamba-num-groups 2 must be a multiple"),
        ("G-", "without --swiglu"),
        ("D-", "needs --dsa-indexer-topk"),
    ],
)
def test_a_pattern_that_megatron_cannot_build_is_refused(small_job, flags, message):
    with pytest.raises(InputError, match=message):
        small_job(f"--hybrid-layer-pattern {flags}")


@pytest.mark.parametrize(
    ("flags", "unmodelled"),
    [
        ("--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec", ()),
        ("--spec megatron.core.models.hybrid.hybrid_layer_specs gated_delta_product_stack_spec", ("--spec",)),
        ("--disable-mamba-mem-eff-path", ("--disable-mamba-mem-eff-path",)),
    ],
)
def test_only_megatrons_usual_stack_is_modelled(small_job, flags, unmodelled):
    assert small_job(f"--hybrid-override-pattern M*M- {flags}").unmodelled == unmodelled
