"""The absent peers of a GPU that stands in for one rank, tried on real CPU tensors."""

import pytest

pytestmark = pytest.mark.probe

RANKS = 4


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def peers(torch):
    from memtwin.probes import peers

    peers.join(1, RANKS)
    yield peers
    torch.distributed.destroy_process_group()


def test_every_buffer_that_a_peer_fills_is_finite(torch, peers):
    def unwritten(*shape):
        return torch.full(shape, torch.nan)

    own = torch.arange(8.0).view(4, 2)
    gathered, scattered, swapped, uneven, received = (unwritten(rows, 2) for rows in (16, 1, 4, 7, 4))
    listed = [unwritten(4, 2) for _ in range(RANKS)]
    peers.all_gather_into_tensor(gathered, own)
    peers.all_gather(listed, own)
    peers.reduce_scatter_tensor(scattered, own)
    peers.all_to_all_single(swapped, own)
    peers.all_to_all_single(uneven, own)
    peers.irecv(received).wait()
    assert all(tensor.isfinite().all() for tensor in (gathered, scattered, swapped, uneven, received, *listed))
    assert torch.equal(gathered, own.repeat(RANKS, 1))
    assert torch.equal(scattered, own[1:2])
    assert received.abs().sum() > 0


def test_counts_add_up_and_floats_do_not_grow(torch, peers):
    counts, floats = torch.tensor([3]), torch.tensor([60000.0], dtype=torch.float16)
    peers.all_reduce(counts)
    peers.all_reduce(floats)
    assert (counts.item(), floats.item()) == (3 * RANKS, 60000)


def test_a_handle_keeps_its_tensor_until_it_is_waited_for(torch, peers):
    from weakref import ref

    tensor = torch.zeros(1)
    handle, alive = peers.isend(tensor), ref(tensor)
    del tensor
    assert alive() is not None
    handle.wait()
    assert alive() is None
