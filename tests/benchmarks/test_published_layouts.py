"""How often the search agrees with NVIDIA's published layouts. docs/accuracy.md has today's figures."""

import runpy
from functools import cache
from pathlib import Path

import pytest

PUBLISHED = runpy.run_path(str(Path(__file__).parents[1] / "inputs" / "published_layouts.py"))
pytestmark = pytest.mark.skipif(not PUBLISHED["TABLE"].exists(), reason="needs the table of published layouts")


@cache
def share_found():
    found = [PUBLISHED["is_found"](row) for row in PUBLISHED["rows"]([])]
    return sum(found) / len(found)


def test_most_are_among_the_first_three(benchmark):
    assert benchmark.pedantic(share_found) > 0.5


@pytest.mark.xfail(strict=True, reason="published layouts differ for like jobs, for reasons that the cost leaves out")
def test_70_percent_are(benchmark):
    assert benchmark.pedantic(share_found) >= 0.7
