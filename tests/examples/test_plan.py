"""The planning example."""

import re
import runpy
from unittest import mock

import pytest

from planner import ShardingPlan
from tests.support.models import ROOT


@pytest.mark.slow
def test_the_example_plans_compares_and_explains_a_failure(tmp_path, capsys):
    with mock.patch("sys.argv", ["", "--out", str(tmp_path / "plan.json")]):
        runpy.run_path(str(ROOT / "examples/plan.py"), run_name="__main__")
    text = capsys.readouterr().out
    plan = ShardingPlan.from_json((tmp_path / "plan.json").read_text())
    assert str(plan) in text
    assert float(re.search(r"would take ([\d.]+) ms", text)[1]) > 1e3 * plan.estimate.step_seconds
    assert re.search(r"On 2 ranks: table .* would fit on 3 ranks", text)
