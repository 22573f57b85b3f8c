import json
import re
from unittest import mock

import online
import pytest

from tests.support.models import torchrun


@pytest.fixture
def alone(capsys):
    """Return what runs the example in this process with a small table, and gives its output."""

    def run(*options):
        with mock.patch("sys.argv", ["", *map(str, options)]), mock.patch("online.USERS", 50_000):
            online.main()
        return capsys.readouterr().out

    return run


def saves(text):
    found = re.findall(r"step +(\d+): (full save|increment) of +([\d,]+) bytes", text)
    return [(int(step), kind, int(size.replace(",", ""))) for step, kind, size in found]


@pytest.mark.parametrize("prefix", ["", "memory://"])
def test_a_trainer_resumes_and_a_server_reads_its_last_save(alone, tmp_path, prefix):
    place = "--checkpoint", f"{prefix}{tmp_path}"
    first = saves(alone(*place, "--role", "train", "--steps", 5, "--save-every", 2))
    assert [save[:2] for save in first] == [(2, "full save"), (4, "increment"), (5, "increment")]
    assert first[2][2] < first[1][2] < first[0][2] / 20
    assert saves(alone(*place, "--role", "train", "--steps", 1))[0][:2] == (6, "full save")
    assert "up to save 4." in alone(*place, "--role", "serve")


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--save-every", 0), "at least 1"), (("--json", "."), "is a folder")],
)
def test_bad_options_are_refused(alone, capsys, options, message):
    with pytest.raises(SystemExit):
        alone(*options)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_server_that_refreshes_beats_one_that_does_not(tmp_path):
    options = "--checkpoint", tmp_path / "run", "--json", tmp_path / "metrics.json"
    text = torchrun("examples/online.py", *options, "--steps", 900, "--save-every", 100)
    assert [kind for _, kind, _ in saves(text)] == ["full save"] + ["increment"] * 8
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["version"] == 9 and metrics["staleness_p50_s"] > 0
    assert metrics["log_loss"] < metrics["log_loss_without_refreshing"]
