"""Shared fixtures, and the skipping of tests that need what this machine lacks."""

import signal
from importlib.metadata import version
from importlib.util import find_spec

import pytest

from memtwin import load_job
from memtwin.probes import Prober

# A shell ignores Ctrl-C in what it starts in the background, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    for marker in ("rehearsal", "long_script"):
        if marker not in config.getoption("markexpr"):
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu")
    if (needs_gpu or item.get_closest_marker("probe")) and not find_spec("megatron"):
        pytest.skip("needs Megatron: install memtwin[trace]")
    if needs_gpu:
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def tracer():
    """One worker for all tests, so that torch and Megatron are imported once."""
    with Prober("trace") as prober:
        yield prober


@pytest.fixture(scope="session")
def installed():
    """The release series of the installed Megatron."""
    return ".".join(version("megatron-core").split(".")[:2])


@pytest.fixture
def small_job():
    """Makes a job of four small layers from further flags."""

    def make(flags="", **options):
        sizes = "--num-layers 4 --hidden-size 512 --num-attention-heads 8 --seq-length 512 --micro-batch-size 2"
        rest = "--max-position-embeddings 512 --vocab-size 8000 --bf16"
        return load_job(flags=f"{sizes} {rest} {flags}".split(), environ={}, **options)

    return make
