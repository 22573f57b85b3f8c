from unittest import mock

import dlrm
import pytest
from reporting import Report


def test_a_files_name_stays_text_in_the_terminal_and_the_plot(tmp_path, capsys):
    options = dlrm.parse_options(["--plot", str(tmp_path / "new/plot.svg")])
    report = Report(options, r"[red]$\nothing$ :smile:")
    report.print("\x1b[2J")
    with mock.patch("reporting.LINE_EVERY_S", -1):
        for step in report.progress(range(300), "training", 300):
            report.record_loss("training", step, 1 / (step + 1))
    report.write({}, {"a model": {"auc": 0.75, "log_loss": None}})
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == [
        r"Data: [red]$\nothing$ :smile:",
        "?[2J",
        "training: 1 of 300, loss 1.0000",
    ]
    assert all(each in options.plot.read_text() for each in (r"$\nothing$", "0.7500", "training"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--plot", "a.txt"], "must end in .png"), (["--json", "."], "is a folder")],
)
def test_a_file_that_could_not_be_written_is_refused_at_once(arguments, message, capsys):
    with pytest.raises(SystemExit):
        dlrm.parse_options(arguments)
    assert message in capsys.readouterr().err
