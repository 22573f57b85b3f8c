import gzip
import io
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clicks import MISSING, NAMES, read_clicks
from ratings import DataError

from tests.support.fuzzing import damaged_bytes, damaged_cells, fuzz

FIRST = ["1", "260", "-2", "", *["7"] * 10, "12e45678", "00000abc", "", *["68fd1e64"] * 23]
SECOND = ["0", *[""] * 13, *["0000000f"] * 24, "", ""]
EXPECTED = [
    [1, 260, -2, None, *[7] * 10, 0x12E45678, 0xABC, MISSING, *[0x68FD1E64] * 23],
    [0, *[None] * 13, *[15] * 24, MISSING, MISSING],
]


def text(rows, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def records(*paths, wants=lambda _: True):
    return [
        [int(label), *(None if math.isnan(n) else n for n in counts), *categories.tolist()]
        for batch in read_clicks(paths, 3, wants)
        for label, counts, categories in zip(*batch, strict=True)
    ]


def parquet(rows, names=NAMES, **types):
    columns = dict(zip(names, map(pa.array, zip(*rows, strict=True)), strict=True))
    table = pa.table(
        {n: each.cast(types.get(n, each.type)) for n, each in reversed(columns.items())}
    )
    pq.write_table(table, file := io.BytesIO(), row_group_size=1)
    return file.getvalue()


CODES = [[None if each == MISSING else each for each in row] for row in EXPECTED]
TYPED = [
    [*row[:14], *(c or None for c in cells[14:])]
    for row, cells in zip(CODES, (FIRST, SECOND), strict=True)
]
OTHER_NAMES = ["Label", *(f"int_{n}" for n in range(13)), *(f"cat_{n}" for n in range(26))]
FLOATS = ["1", "260.0", "-2.0", *FIRST[3:]]
FORMS = {
    "parquet": parquet(
        TYPED,
        label=pa.bool_(),
        I1=pa.float32(),
        C1=pa.binary(),
        C2=pa.dictionary(pa.int8(), pa.string()),
    ),
    "parquet of text": parquet([FIRST, SECOND]),
    "parquet of codes": parquet(CODES, OTHER_NAMES, Label=pa.float64(), cat_2=pa.float64()),
    "parquet from Spark": parquet([FIRST, SECOND], [f"_c{n}" for n in range(40)]),
    "tabs": text([FIRST, SECOND]).encode(),
    "no last line end": text([FIRST, SECOND])[:-1].encode(),
    "joined": b"".join(text([NAMES, row], ",").encode("utf-8-sig") for row in (FIRST, SECOND)),
    "gzip": gzip.compress(text([FIRST, SECOND]).encode(), mtime=0),
    "commas": text([NAMES, FLOATS, SECOND], ",").encode(),
    "spreadsheet": text([["Clicks"], NAMES, FIRST, [""] * 40, SECOND], ";", "\r\n").encode(
        "utf-16"
    ),
    "quoted": text([[f'"{cell}"' for cell in row] for row in (NAMES, FIRST, SECOND)], ",").encode(
        "utf-8-sig"
    ),
    "reordered, with an index": text(
        [[n, *row[::-1]] for n, row in zip(["", "0", "1"], (NAMES, FIRST, SECOND), strict=True)],
        ",",
    ).encode(),
}


def test_a_folder_as_spark_writes_it(tmp_path):
    (tmp_path / "day=2").mkdir()
    (tmp_path / "day=2" / "part-0.parquet").write_bytes(parquet([SECOND]))
    (tmp_path / "day=1.parquet").write_bytes(parquet([FIRST]))
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".day=1.parquet.crc").write_bytes(b"crc")
    assert records(tmp_path) == EXPECTED


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_records(form, tmp_path):
    (path := tmp_path / "clicks").write_bytes(FORMS[form])
    assert records(path) == EXPECTED


def test_records_are_numbered_across_files(tmp_path):
    (path := tmp_path / "clicks").write_bytes(FORMS["commas"])
    assert records(path, path, path, wants=lambda number: number % 3 == 1) == EXPECTED[::-1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (text([["#DIV/0!", *FIRST[1:]]]), "label '#DIV/0!' is not 0 or 1"),
        (text([["1", "2.5", *FIRST[2:]]]), "I1 '2.5' is not a plain whole number"),
        (text([[*FIRST[:14], "1.2E+45679", *FIRST[15:]]]), "C1 .*a spreadsheet"),
        (text([[*FIRST, "1"]]), "41 fields, not 40"),
        (text([FIRST[:20]]), "20 fields, not 40"),
        (text([FIRST])[:-4], "the file ends within its last category"),
        (text([["1", "9" * 400, *FIRST[2:]]]), "I1 is longer than 100 characters"),
        ('"' + "x" * 140_000, "longer than 65,536 characters"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named_by_file_and_number(line, message, tmp_path):
    (path := tmp_path / "day_0").write_text(text([FIRST, SECOND]) + line)
    with pytest.raises(DataError, match=f"day_0, line 3: .*{message}"):
        records(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not look like Criteo"),
        (FORMS["parquet"][:-9], "cannot read"),
        (parquet([FIRST[1:]], NAMES[1:]), "must have the columns label.* but has 39"),
        (parquet([CODES[0], [2, *CODES[0][1:]]]), "row 2: its label '2' is not 0 or 1"),
        (parquet([[1, math.inf, *FIRST[2:]]]), "I1 'inf' is neither text nor a finite number"),
        (parquet([[*FIRST[:-1], [7]]]), r"C26 '\[7\]' is neither"),
        (parquet([[*FIRST[:-1], 2.0**60]]), "C26 .* is a float that is not exactly an integer"),
        (text([["click", *NAMES[1:]], FIRST]).encode(), "line 1: a header must name label"),
        (FORMS["gzip"][:-12], "cannot read"),
        (text([FIRST[:3], FIRST]).encode(), "line 1: .*3 fields"),
    ],
    ids=range(10),
)
def test_a_file_of_another_kind_is_refused(content, message, tmp_path):
    (path := tmp_path / "clicks").write_bytes(content)
    with pytest.raises(DataError, match=message):
        records(path)


def test_any_file_gives_records_or_a_data_error(request, tmp_path):
    def check(content):
        (path := tmp_path / "clicks").write_bytes(content)
        try:
            found = records(path)
        except DataError as error:
            assert str(path) in str(error)
            return
        for label, *rest in found:
            assert label in (0, 1) and len(rest) == 39
            assert content[:4] == b"PAR1" or all(MISSING <= code < 2**32 for code in rest[13:])

    cells = damaged_cells([NAMES, FIRST, SECOND], "\t,;") | damaged_cells([FIRST, SECOND], "\t,")
    fuzz(request, cells | damaged_bytes(*FORMS.values()), check)
