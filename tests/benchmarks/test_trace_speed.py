"""How long one traced rank takes after the imports, and how much memory its process needs."""

import threading
import time

import pytest

from memtwin.validation.cases import find_cases

pytestmark = pytest.mark.probe


def watch_children(stop, highest):
    import psutil

    while not stop.is_set():
        for child in psutil.Process().children(recursive=True):
            try:
                highest["rss_mb"] = max(highest.get("rss_mb", 0), child.memory_info().rss // 10**6)
            except psutil.NoSuchProcess:
                continue
        time.sleep(0.1)


@pytest.mark.benchmark(group="one traced rank")
@pytest.mark.parametrize("name", ["llama3-70b-tp8-sp-pp4-vp5-dp16", "deepseek-v3 in 16 stages"])
def test_one_rank(benchmark, tracer, deepseek_v3, name):
    job = deepseek_v3 if name.startswith("deepseek") else find_cases([name])[0].job()
    # The second stage of DeepSeek-V3 is the first with experts in both its chunks.
    rank, stop = job.parallel.stage_stride * (job is deepseek_v3), threading.Event()
    threading.Thread(target=watch_children, args=(stop, benchmark.extra_info), daemon=True).start()
    profile = benchmark.pedantic(tracer.measure, (job, [rank]), warmup_rounds=1, rounds=3)
    stop.set()
    print(f"{name}: {benchmark.extra_info['rss_mb']} MB")
    assert profile.ranks[0].peak_bytes
