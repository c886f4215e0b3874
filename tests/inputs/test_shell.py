"""The words that memtwin works out for a command are those that bash gives it. Only these snippets are ever run."""

import shutil
import subprocess
from pathlib import Path

import pytest

from memtwin.errors import InputError
from memtwin.inputs.shell.script import Script

SNIPPETS = (Path(__file__).with_name("scripts") / "snippets.txt").read_text().split("----\n")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_words_are_those_of_bash(snippet, tmp_path):
    if "| bc" in snippet and not shutil.which("bc"):
        snippet = snippet.replace('$(echo "$a*4" | bc)', "")
    show = "show() { printf '%s\\0' \"$@\" >> words; echo >> words; }; export -f show; set -f\n"
    subprocess.run(
        [shutil.which("bash"), "-c", show + snippet], cwd=tmp_path, env={"PATH": "/usr/bin:/bin"}, check=True
    )
    real = [line.split("\0")[:-1] for line in (tmp_path / "words").read_text().split("\n")[:-1]]
    script = Script(snippet, "test", None, {}, [])
    words = [[script.words.unknowns.shown(word) for word in command.words] for command in script.commands]
    assert ([each[each.index("show") + 1 :] for each in words], script.unparsed) == (real, {})


@pytest.mark.parametrize(
    "text",
    [
        "A=x; while true; do A=$A$A; done",
        "A=(x); for i in {1..99}; do A=(${A[@]} ${A[@]}); done",
        "for a in {1..999}; do for b in {1..999}; do x; done; done",
        "f() { f; f; }; f",
        "A=" + "$(" * 3000 + ")" * 3000,
    ],
    ids=range(5),
)
def test_a_script_that_would_not_end_is_refused(text):
    with pytest.raises(InputError, match=r"limit|nested too deeply"):
        Script(text, "test", None, {}, [])
