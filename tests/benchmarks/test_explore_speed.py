"""How soon the page of `memtwin explore` gets its answer."""

import json
from threading import Thread
from urllib.request import Request, urlopen

import pytest

from memtwin.explore.answers import Explorer
from memtwin.explore.server import Server
from memtwin.megatron.readers.description import Description


@pytest.mark.benchmark(group="explore: the verdict for a 70B model, over HTTP")
@pytest.mark.parametrize("layout", [{"tp": "8"}, {"tp": "4", "pp": "8", "vp": "5"}], ids=str)
def test_the_answer_follows_within_100_ms(benchmark, layout):
    state = json.dumps({"model": "llama3-70b", "gpus": "512", "seq": "8192", **layout}).encode()
    with Server(Explorer("", Description(), []), 0) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        request = Request(f"{server.address}verdict", state, {"Content-Type": "application/json"})
        answer = benchmark.pedantic(lambda: json.load(urlopen(request)), rounds=20)
        server.shutdown()
    assert answer["gpus"] == "512 x h100"
    assert benchmark.disabled or benchmark.stats["median"] < 0.1
