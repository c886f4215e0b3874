from pathlib import Path

import pytest

from memtwin.megatron.script import load_script
from memtwin.probes import Prober
from memtwin.probes.targets import SCRIPT

SIZES = "--num-layers 2 --hidden-size 256 --num-attention-heads 4 --seq-length 256 --max-position-embeddings 256"


@pytest.fixture(scope="session")
def runner():
    """One worker for all scripts, so that torch and TE are imported once."""
    with Prober("trace", target=SCRIPT) as prober:
        yield prober


@pytest.fixture(scope="session")
def fork():
    return Path(__file__).with_name("fork.py")


@pytest.fixture(scope="session")
def small():
    return f"{SIZES} --micro-batch-size 2 --vocab-size 1024 --bf16".split()


@pytest.fixture
def written(tmp_path):
    """Makes a job of a script's text."""

    def make(text, **options):
        path = tmp_path / "train.py"
        path.write_text(text)
        return load_script(path, **options)

    return make
