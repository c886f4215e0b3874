from threading import Thread

import pytest

from memtwin.explore.answers import Explorer
from memtwin.explore.server import Server
from memtwin.megatron.readers.source import read_source


@pytest.fixture(scope="module")
def server():
    """As `memtwin explore llama3-8b --world-size 8 -- --seq-length 8192 --tensor-model-parallel-size 2` starts it."""
    flags = ["--seq-length", "8192", "--tensor-model-parallel-size", "2"]
    with Server(Explorer("llama3-8b", read_source("llama3-8b"), flags, world_size=8), 0) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
