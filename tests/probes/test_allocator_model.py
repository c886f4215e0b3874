"""The trace's model of PyTorch's caching allocator, against the rules of c10/cuda/CUDACachingAllocator.cpp."""

import random

import pytest

from memtwin.errors import InputError

pytestmark = pytest.mark.probe
MIB = 2**20


@pytest.fixture
def make():
    allocator = pytest.importorskip("memtwin.probes.trace.allocator")

    def make(options="", capacity=float("inf")):
        return allocator.CachingAllocator(allocator.read_options({"PYTORCH_CUDA_ALLOC_CONF": options}), capacity * MIB)

    return make


def run(allocator, script):
    """`a=12` allocates 12 MiB, `a=12@1` on stream 1, `-a` releases, and `empty` empties the cache."""
    for word in script.split():
        if word == "empty":
            allocator.empty_cache()
        elif word.startswith("-"):
            allocator.release(word[1:])
        else:
            key, _, request = word.partition("=")
            size, _, stream = request.partition("@")
            allocator.allocate(key, int(float(size) * MIB), int(stream or 0))
    return allocator.reserved / MIB


@pytest.mark.parametrize(
    ("options", "script", "reserved"),
    [
        pytest.param("", "a=0.001 b=1 c=0.5", 2, id="small requests share 2 MiB"),
        pytest.param("", "a=1.5 b=9 c=9", 20, id="middling requests share 20 MiB"),
        pytest.param("", "a=10.5", 12, id="large requests are rounded to 2 MiB"),
        pytest.param("", "a=100 -a b=0.5", 102, id="the pools are apart"),
        pytest.param("", "a=100 -a b=100@1", 200, id="streams are apart"),
        pytest.param("", "a=100 -a b=30 c=30 d=40", 100, id="a cached block is split"),
        pytest.param("", "a=100 -a b=30 c=30 -b -c d=100", 100, id="neighbours are joined"),
        pytest.param("", "a=50 b=50 -a -b c=100", 200, id="segments are never joined"),
        pytest.param("", "a=100 b=40 -a -b c=30 d=100", 140, id="the best fit is taken"),
        pytest.param("", "a=100 b=40 -a c=50 -b empty", 100, id="only whole segments are given back"),
        pytest.param("max_split_size_mb:64", "a=100 -a b=30", 130, id="an oversize block is not split"),
        pytest.param("roundup_power2_divisions:4", "a=1200", 1280, id="divisions"),
        pytest.param("expandable_segments:True", "a=50 b=50 -a -b c=100", 100, id="one expandable segment"),
        pytest.param("expandable_segments:True", "a=21", 40, id="pages of 20 MiB"),
        pytest.param("expandable_segments:True", "a=50 b=50 c=20 -b empty", 80, id="whole pages are unmapped"),
    ],
)
def test_rules(make, options, script, reserved):
    assert run(make(options), script) == reserved


@pytest.mark.parametrize(("options", "peak"), [("", 120), ("expandable_segments:True", 140)])
def test_a_full_gpu_makes_it_empty_the_cache(make, options, peak):
    allocator = make(options, capacity=150)
    run(allocator, "a=100 b=20 -a -b" if not options else "a=100 b=20 -a")
    run(allocator, "c=120")
    assert allocator.reserved_peak == peak * MIB


@pytest.mark.parametrize("options", ["", "expandable_segments:True", "max_split_size_mb:32"])
def test_live_blocks_are_covered_and_all_comes_back(make, options):
    allocator, live, chance = make(options, capacity=2000), {}, random.Random(0)
    for key in range(3000):
        if live and chance.random() < 0.49:
            allocator.release(gone := chance.choice(list(live)))
            del live[gone]
        else:
            live[key] = int(2 ** chance.uniform(0, 28))
            allocator.allocate(key, live[key], key % 2)
        if key % 500 == 0:
            allocator.empty_cache()
        assert sum(live.values()) <= allocator.reserved <= allocator.reserved_peak
    for key in live:
        allocator.release(key)
    allocator.empty_cache()
    assert allocator.reserved == 0


def test_options_that_torch_refuses(make):
    with pytest.raises(InputError, match="PyTorch refuses"):
        make("expandable_segments:yes")
