"""The one reader of YAML, which jobs, run configs and cases share."""

import pytest

from memtwin.errors import InputError
from memtwin.inputs.yaml_document import YamlDocument


def test_values_keep_their_text_and_tags_build_nothing():
    text = "a: 010\nb: [0.10, null]\nc: !!python/object/apply:os.getcwd []\nd: !!float 5e8"
    assert YamlDocument(text, "f").content == {"a": "010", "b": ["0.10", "null"], "c": [], "d": "5e8"}


def test_a_case_files_plain_tags_give_types():
    assert YamlDocument("a: 5e8\nb: !!float 5e8", "f", follow_tags=True).content == {"a": "5e8", "b": 5e8}


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later():
    document = YamlDocument("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc:\n  x: 3\n  <<: [*a, *b]\n", "f")
    merged = document.content["c"]
    assert (merged, document.repeats) == ({"x": "3", "y": "1", "z": "2"}, [])
    assert [document.place(merged, key) for key in "xyz"] == ["f, line 4", "f, line 1", "f, line 2"]


def test_nested_aliases_are_built_once():
    text = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(100))
    assert YamlDocument(text, "f").content["a100"] == {"x": "1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: !!python/object/apply:os.getcwd []", "line 1 is not valid YAML"),
        ("a: !!int x", "not of the type that its tag names"),
        ("a: {<<: x}", "`<<` takes mappings"),
        ("? [a]\n: b", "line 1: expected one `name: value`"),
        pytest.param(
            f"a: &a {{{','.join(map(str, range(500)))}}}\nb: {{<<: [{'*a,' * 500}]}}", "fewer than", id="many"
        ),
    ],
)
def test_bad_yaml_is_refused_with_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        YamlDocument(text, "f", follow_tags=True)


@pytest.mark.parametrize(
    "text",
    ["a: &a [*a]", "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))],
    ids=range(2),
)
def test_aliases_that_multiply_are_refused(text):
    with pytest.raises(InputError, match="aliases that repeat its values beyond the limit"):
        YamlDocument(text, "f")
