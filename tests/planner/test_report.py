"""The table printer."""

from planner.report import aligned


def test_columns_line_up_under_wide_characters():
    assert aligned([("商品", "1"), ("tag", "22")]) == ["商品  1", "tag   22"]


def test_a_cell_cannot_break_its_line_or_control_the_terminal():
    assert aligned([("a\nb\x1b[2J", "[red]x")]) == [r"a\nb\x1b[2J  [red]x"]
