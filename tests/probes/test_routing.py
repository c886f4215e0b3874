"""The routing that both probes impose, and the token counts that a lone rank gets from its absent peers."""

import pytest

pytestmark = pytest.mark.probe

EXPERTS = "--num-experts 8 --expert-model-parallel-size 4 --disable-bias-linear --moe-grouped-gemm"


@pytest.mark.parametrize(
    ("imbalance", "capacity_factor", "loads"),
    [
        (1, None, [25] * 8),
        (2, None, [16, 16, 50, 50, 17, 17, 17, 17]),
        (9, None, [0, 0, 100, 100, 0, 0, 0, 0]),
        (2, 1.2, [16, 16, 30, 30, 17, 17, 17, 17]),
    ],
)
def test_the_busiest_ranks_experts_get_their_share(imbalance, capacity_factor, loads):
    from memtwin.probes.routing import routes

    chosen, indices = routes(100, 8, 2, 4, 1, imbalance, capacity_factor, False)
    assert chosen.sum(dim=0).tolist() == loads
    assert (indices[:, 0] != indices[:, 1]).all()
    assert chosen.sum(dim=1).max() == 2
    # Under a capacity the router gives no indices, and the tokens that are kept are dealt anew.
    assert capacity_factor or chosen.gather(1, indices).all()


@pytest.mark.parametrize("dispatcher", ["allgather", "alltoall", "flex", "flex --moe-flex-dispatcher-backend hybridep"])
def test_every_dispatcher_brings_the_experts_the_load_that_was_asked_for(tracer, small_job, dispatcher):
    job = small_job(f"{EXPERTS} --num-layers 1 --moe-token-dispatcher-type {dispatcher} --expert-imbalance 1.5")
    profile = tracer.measure(job, [2])
    (row,) = [row for row in profile.ranks[0].modules if row.path.endswith("experts.linear_fc1")]
    tokens, topk, width = 2 * 512, 2, 4 * 512
    assert row.activation_bytes == 1.5 * tokens * topk * width * 2
    assert not [warning for warning in profile.warnings if "guessed" in warning]
