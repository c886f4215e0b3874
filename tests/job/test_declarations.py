"""What the declarations of settings promise: each stands once, and what is classed as modelled is read."""

import ast
import dataclasses
import pickle
import re
from collections import Counter
from pathlib import Path

import pytest

from memtwin import megatron
from memtwin.megatron.job import Settings
from memtwin.megatron.job.arguments import SIZES
from memtwin.megatron.job.flags import flag_table, flags_by_dest
from memtwin.megatron.load import load_job

FOLDER = Path(megatron.__file__).parent


def attributes(nodes):
    found = (node for root in nodes for node in ast.walk(root) if isinstance(node, ast.Attribute))
    return {node.attr for node in found if isinstance(node.ctx, ast.Load)}


def trees(pattern):
    return [ast.parse(path.read_bytes()) for path in FOLDER.glob(pattern)]


@pytest.fixture(scope="module")
def read_by_twin():
    return attributes(trees("twin/**/*.py"))


@pytest.fixture(scope="module")
def read(read_by_twin):
    """By the twin, or on the way to what the twin reads. A check or a warning makes no figure, and does not count."""
    functions = [node for tree in trees("job/*.py") for node in tree.body if isinstance(node, ast.FunctionDef)]
    deriving = [function for function in functions if function.name.startswith("derive")]
    return read_by_twin | attributes([*deriving, *trees("job/derive.py"), *trees("job/pipeline.py")])


def test_every_modelled_flag_is_read(read):
    unread = {flag.name for flag in flag_table().values() if flag.effect == "modelled" and flag.dest not in read}
    assert unread == set()


def test_the_twin_reads_no_flag_of_another_class(read_by_twin):
    assert [dest for dest, flag in flags_by_dest().items() if flag.effect != "modelled" and dest in read_by_twin] == []


def test_no_flag_is_declared_twice():
    lines = (FOLDER / "job" / "flags.txt").read_text().splitlines()
    names = [word for line in lines if line.startswith("--") for word in line.split() if word.startswith("--")]
    names += [flags_by_dest()[field.name].name for field in dataclasses.fields(Settings) if field.metadata]
    names += [name for name, flag in flag_table().items() if flag.architecture or name != flag.name]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_messages_name_only_known_arguments():
    text = "".join(path.read_text() for path in FOLDER.glob("job/*.py"))
    names = set(re.findall(r"(?<!`)<(\w+)>", text))
    assert names - flags_by_dest().keys() - SIZES.keys() == {"world_size", "gpu"}


def test_settings_are_a_frozen_dataclass():
    job = load_job("gpt2-124m", environ={})
    deeper = dataclasses.replace(job.settings, num_layers=24)
    assert dataclasses.asdict(deeper) == dataclasses.asdict(job.settings) | {"num_layers": 24}
    assert len({deeper, job.settings, dataclasses.replace(deeper, num_layers=12)}) == 2
    assert dataclasses.replace(job, settings=deeper).settings.num_layers == 24
    assert pickle.loads(pickle.dumps(job)) == job
    assert "num_layers=24" in repr(deeper)
    with pytest.raises(dataclasses.FrozenInstanceError):
        deeper.num_layers = 1
    with pytest.raises(TypeError, match="num_layer"):
        dataclasses.replace(deeper, num_layer=1)
