"""Reading ratings as people save them."""

import gzip

import pytest
from ratings import DataError, generate_histories, read_histories

from tests.support.fuzzing import damaged_bytes, damaged_cells, fuzz

ROWS = [(7, 30, 4.0, 300), (7, 1200, 3.5, 100), (7, 20, 1.0, 300), (9, 20, 2.0, 5)]
HEADER = "userId,movieId,rating,timestamp"


def lines(separator=",", header=HEADER, rows=ROWS):
    heading = [header.replace(",", separator)] if header else []
    return "\n".join([*heading, *(separator.join(map(str, row)) for row in rows)]) + "\n"


FORMS = {
    "plain": lines().encode(),
    "u.data": lines("\t", None).encode(),
    "ratings.dat": lines("::", None).encode(),
    "windows": ("\ufeff" + lines(";").upper()).replace("\n", "\r\n").encode(),
    "utf-16": lines("\t").encode("utf-16"),
    "gzip": gzip.compress(lines().encode(), mtime=0),
    "title and blank rows": ("My ratings\n\n" + lines() + ",,,\n").encode(),
    "grouped digits": lines().replace("1200", '"1,200"').encode(),
    "other order": lines(",", "timestamp,rating,item_id,user_id", [r[::-1] for r in ROWS]).encode(),
    "shuffled": lines(rows=ROWS[::-1]).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_histories(tmp_path, form):
    (path := tmp_path / "ratings").write_bytes(FORMS[form])
    data = read_histories(path)
    assert [data.item_names[item] for item in data.sequences[0]] == [
        *("item 1200", "item 20", "item 30")
    ]
    assert data.user_ids == [7]
    assert "without 1 users" in data.source


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "does not look like MovieLens ratings"),
        ("a,b,c,d\n1,2,3,4\n", "does not look like MovieLens ratings"),
        (HEADER, "no user with 3 or more"),
        (lines() + "7,x,1,1\n", "line 6: .*item 'x'"),
        (lines() + "7,1\n", "line 6: .*2 fields"),
        (lines() + "7,1.200,1,1\n", "line 6: .*'1.200'"),
        (lines() + "7,1,1,01/02/2024\n", "line 6: .*a date like"),
        pytest.param(lines() + "7,1,1," + "9" * 400, "line 6: .*time is longer than", id="time"),
        pytest.param(lines() + "7" * 2**17, "line 6: .*longer than 65,536", id="line"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, message):
    (path := tmp_path / "ratings.csv").write_text(text)
    with pytest.raises(DataError, match=rf"ratings\.csv.*{message}"):
        read_histories(path)


def test_item_ids_of_64_bits_stay_apart(tmp_path):
    rows = [(7, item, 1, time) for time, item in enumerate([2**63 + 1, 5, 2**63])]
    (path := tmp_path / "ratings.csv").write_text(lines(rows=rows))
    assert read_histories(path).sequences[0].tolist() == [2, 0, 1]


def test_damaged_titles_are_named(tmp_path):
    (tmp_path / "ratings.csv").write_text(lines())
    (tmp_path / "movies.csv").write_bytes(gzip.compress(b"20,Heat")[:-9])
    with pytest.raises(DataError, match=r"cannot read .*movies\.csv"):
        read_histories(tmp_path / "ratings.csv")


@pytest.mark.parametrize("name", ["ratings.csv", "movies.csv"])
def test_any_file_gives_histories_or_a_data_error(name, request, tmp_path):
    def check(content):
        (tmp_path / name).write_bytes(content)
        try:
            data = read_histories(tmp_path / "ratings.csv")
        except DataError as error:
            assert str(tmp_path / name) in str(error)
            return
        assert min(map(len, data.sequences)) >= 3
        used = {item for sequence in data.sequences for item in sequence.tolist()}
        assert used == set(range(len(data.item_names)))

    (tmp_path / "ratings.csv").write_bytes(FORMS["plain"])
    rows, titles = [HEADER.split(","), *ROWS, *ROWS], b'movieId,title\n20,"Heat, The"\n'
    contents = {
        "ratings.csv": damaged_cells(rows, [",", "::", "\t", " "]) | damaged_bytes(*FORMS.values()),
        "movies.csv": damaged_bytes(titles, gzip.compress(titles, mtime=0)),
    }
    fuzz(request, contents[name], check)


def test_generated_histories_say_so_and_repeat():
    first, second = generate_histories(3, 20, 50), generate_histories(3, 20, 50)
    assert "generated" in first.source
    assert [list(s) for s in first.sequences] == [list(s) for s in second.sequences]


def test_raw_ids_are_any_64_bits_signed_or_not(tmp_path):
    path, items = tmp_path / "u.data", [-(2**63), 2**64 - 1, 2**63 - 1]
    path.write_text("".join(f"1\t{item}\t5\t{time}\n" for time, item in enumerate(items)))
    data = read_histories(path, raw_ids=True)
    assert data.sequences[0].tolist() == data.item_ids.tolist() == [-(2**63), -1, 2**63 - 1]
    assert data.item_names == [f"item {item}" for item in items]
    for item, message in ((2**64, "does not fit in 64 bits"), (-1, "same 64 bits")):
        (tmp_path / "more").write_text(f"{path.read_text()}1\t{item}\t5\t9\n")
        with pytest.raises(DataError, match=message):
            read_histories(tmp_path / "more", raw_ids=True)
