"""Two real nights on two Megatron versions, through the gate to the page. `nox -s loop` traces them, and runs this."""

import os
import re
from pathlib import Path
from xml.etree import ElementTree

from memtwin.history.store import History


def test_an_upgrade_of_megatron_reaches_the_page(show, run_cli):
    reports = Path(os.environ["MEMTWIN_LOOP_REPORTS"])
    first, second = History(reports)
    upgrade = f"megatron {first.versions['megatron']} → {second.versions['megatron']}"
    gate = run_cli("gate", "--reports", reports)
    assert gate.exit_code == 1
    assert upgrade in gate.stdout
    tests = ElementTree.parse(reports / "gate.xml").iter("testcase")
    grown = {test.get("name") for test in tests if test.find("failure[@type='growth']") is not None}
    assert 0 < len(grown) < len(second.cases)

    screen = show(reports=reports)
    assert screen.words("#verdict.bad .tag").startswith("Gate failed")
    assert f"within tolerance in all {len(second.cases)} cases, but memory grew in {len(grown)}" in screen.words("h1")
    failure = screen.all(".failure")[0]
    assert f"Since {second.started:%Y-%m-%d %H:%M}" in failure
    assert "The real model and the estimate both changed." in failure
    assert upgrade in failure
    assert re.search(r"\+[\d.]+ [MG]iB", screen.click(".failure p a").words(".stages, .tree .chosen"))
    assert set(screen.visit("view=cases&status=grew").all(".name")) == grown
    screen.assert_map_is_the_csv(reports / "latest")
    (line,) = screen.visit("view=factors").traces("factor")
    assert line["x"] == [0, 1]
    assert upgrade in screen.words(".readout")
