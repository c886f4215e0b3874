"""Skips the tests that need what this machine lacks. pyproject.toml registers the markers."""

from importlib.util import find_spec

import pytest


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu")
    if (needs_gpu or item.get_closest_marker("probe")) and not find_spec("megatron"):
        pytest.skip("needs Megatron: install memtwin[trace]")
    if needs_gpu:
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
