"""A table as people save it gives the clean table's rows, or a message that names the cause."""

import csv
import json
import random

import numpy as np
import openpyxl
import pandas as pd
import pytest

from inputs.samples import read, write
from perdure.data.description import InputDescription
from perdure.errors import PerdureError

NUMBERS = "width,leaf area,label\n1.5,-2,café\n0.25,1200.5,tea\n3,7,café\n"
FEATURES = [[1.5, -2], [0.25, 1200.5], [3, 7]]
LABELS = ["café", "tea", "café"]
TEXTS = 'text,label\nmy card is lost,café\n"where, is the ""money""",tea\nOù; transfer,café\n'


def rewritten(table, change=lambda rows: rows, **dialect):
    class Lines(list):
        write = list.append

    lines = Lines()
    rows = change(list(csv.reader(table.splitlines())))
    csv.writer(lines, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return "".join(lines)


def below_header(table, line):
    return table.replace("\n", f"\n{line}\n", 1)


HARMLESS = {
    "clean": lambda t: t,
    "semicolons": lambda t: rewritten(t, delimiter=";"),
    "tabs": lambda t: rewritten(t, delimiter="\t"),
    "bars": lambda t: rewritten(t, delimiter="|"),
    "all quoted": lambda t: rewritten(t, quoting=csv.QUOTE_ALL),
    "space after commas": lambda t: rewritten(t, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "byte-order mark": lambda t: "\ufeff" + t,
    "two byte-order marks": lambda t: "\ufeff\ufeff" + t,
    "Markdown": lambda t: below_header(
        rewritten(t, lambda rows: [["", *r, ""] for r in rows], delimiter="|"), "|---|:--|"
    ),
    "CRLF": lambda t: t.replace("\n", "\r\n"),
    "CR": lambda t: t.replace("\n", "\r"),
    "mixed line ends": lambda t: t.replace("\n", "\r\n", 2),
    "no last line end": lambda t: t.rstrip(),
    "empty rows": lambda t: "\n" + t.replace("\n", "\n\n"),
    "row of spaces": lambda t: below_header(t, "   "),
    "rows of separators": lambda t: below_header(t, ",,") + ",\n",
    "title": lambda t: "Export of 3 May\n\n" + t,
    "padded title": lambda t: rewritten(t, lambda r: [["Export"] + [""] * (len(r[0]) - 1), *r]),
    "details above": lambda t: "Author,Ana\nDate,2024-05-03\n\n" + t,
    "sep line": lambda t: "sep=;\n" + rewritten(t, delimiter=";"),
    "header in capitals": lambda t: rewritten(t, lambda r: [[c.upper() for c in r[0]], *r[1:]]),
    "spaces in header": lambda t: rewritten(t, lambda r: [[f" {c} " for c in r[0]], *r[1:]]),
    "spaces in cells": lambda t: rewritten(t, lambda rows: [[f"{c} " for c in r] for r in rows]),
    "separator at line ends": lambda t: t.replace("\n", ",\n"),
    "decomposed accent": lambda t: t.replace("é", "e\u0301", 1).replace("ù", "u\u0300"),
    "header repeated": lambda t: below_header(t, t.partition("\n")[0]),
    "pandas index": lambda t: rewritten(
        t, lambda rows: [[at - 1 if at else "", *r] for at, r in enumerate(rows)]
    ),
}


@pytest.mark.parametrize("form", HARMLESS)
def test_a_form_of_a_numeric_table_gives_its_numbers(tmp_path, form):
    known = read(write(tmp_path / "clean.csv", NUMBERS)).description
    path = write(tmp_path / "form.csv", HARMLESS[form](NUMBERS))
    for got in (read(path), read(path, known=known)):
        assert (got.features.tolist(), got.labels) == (FEATURES, LABELS)
        assert known.difference(got.description) is None
    assert read(path, known=known, label_use="ignored").features.tolist() == FEATURES


@pytest.fixture(scope="module")
def clean_texts(text_encoder):
    texts = ["my card is lost", 'where, is the "money"', "Où; transfer"]
    return read(texts, labels=LABELS, encoder=text_encoder)


@pytest.mark.parametrize("form", HARMLESS)
def test_a_form_of_a_text_table_gives_its_texts(tmp_path, text_encoder, clean_texts, form):
    path = write(tmp_path / "form.csv", HARMLESS[form](TEXTS))
    first = read(path, encoder=text_encoder)
    later = read(path, known=first.description, label_use="ignored")
    assert first.labels == LABELS
    for got in (first, later):
        np.testing.assert_allclose(got.features, clean_texts.features, atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        ("1,5;x\n-0,25;y", {}, [1.5, -0.25]),
        ("1.234,5;x\n2.000;y", {}, [1234.5, 2000]),
        ("1\u00a0234,5;x\n1,250;y", {}, [1234.5, 1.25]),
        ("1,234.5;x\n2,000;y", {}, [1234.5, 2000]),
        ("1.5;x\n1.234;y", {}, [1.5, 1.234]),
        ("1,234;x\n2;y", {"decimal": ","}, [1.234, 2]),
        ("1,234;x\n2;y", {"decimal": "."}, [1234, 2]),
        ("−3;x\n1,5E+02;y", {}, [-3, 150]),
        ("TRUE;x\nfalse;y", {}, [1, 0]),
        ("$10.50;x\n-$1,200.25;y", {}, [10.5, -1200.25]),
        ("(1.5);x\n($2);y", {}, [-1.5, -2]),
        ("10,5 €;x\n12,5 %;y", {}, [10.5, 0.125]),
        ("\uff11\uff12;x\n10%;y", {}, [12, 0.1]),
    ],
)
def test_numbers_that_can_mean_one_thing_are_read(tmp_path, rows, options, expected):
    got = read(write(tmp_path / "t.csv", f"size;label\n{rows}"), **options)
    assert got.features[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,label\n", "header but no rows"),
        ("1,2,x\n3,4,y\n", "first row must name the columns"),
        ("a,b\n1,2\n", "--label.*'a', 'b'"),
        ("a,a,label\n1,2,x\n", "columns that share a name"),
        ("a,label\n1,\n2,\n", "No row can be used.*no label yet.*row 2"),
        ("a,b,label\n1,2,x\n3,4,x\n5,six,y\n", "Row 4 .* column 'b', holds 'six', which is not a"),
        ("a,label\n1,x\n" + "#DIV/0!,y\n" * 3, "Row 3 .* '#DIV/0!', which is not a number"),
        ("a,label\n1,x\n10²,y\n", "Row 3 .* '10²', which is not a number"),
        ("a,label\n1,x\n2,#N/A\n", "Row 3 .* spreadsheet error #N/A"),
        ("\ufeff\ufeff", "is empty"),
        ("__label__a Where is it?\n__label__b Thanks\n", "label in cells of their own"),
        ("a,label\n1,x\n2,x\ninf,y\n", "Row 4 .* 'inf'"),
        ("a,label\n1,x\n2,x\n1_0,y\n", "Row 4 .* '1_0'"),
        ("a,label\n1,x\n1e39,y\n", "Row 3 .* too large"),
        ("a;label\n1,234;x\n2;y\n", "'1,234'.*--decimal"),
        ("a;label\n1.234;x\n2;y\n", "'1.234'.*--decimal"),
        ("a;label\n1,5;x\n2,5;x\n3.5;y\n", "Row 4 .* decimal mark in this file is ','"),
        ("a,b,label\n1,2,x\n3,4,y\n5,6,5,x\n", "Row 4 .* 4 cells where the header has 3"),
        ("a,b,label\n1,2,x\n3,4,y\n5,6", "Row 4 .* 2 cells"),
        ("label,a\nx,1\ny,2\nTotal,3\n", "Row 4 .* summary"),
        ("text,label\nhello,a\nyes, please,b\n", "Row 3 .* must be in quotes"),
        ('text,label\nhello,a\n"open,b\nmore,c\n', "Row 3 .* quote"),
        ('vector,label\n"[1, 2]",a\n', "lists .*'vector'"),
        ("file,label\n1.jpg,a\n", "names of pictures.*'file'"),
        ("a,label\n1,café\n".encode("cp1252"), "--encoding"),
        ("a,label\n1,x\n".encode("utf-16"), "--encoding"),
        ("a,label\n1,x\n".encode("utf-16-le"), "--encoding"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(PerdureError, match=message):
        read(write(tmp_path / "t.csv", content))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_when_named(tmp_path, encoding):
    assert (
        read(write(tmp_path / "t.csv", NUMBERS.encode(encoding)), encoding=encoding).labels
        == LABELS
    )


@pytest.mark.parametrize("name", ["t.tsv", "t.jsonl", "t [1].parquet", "t.xlsx", "T.CSV"])
def test_every_format_gives_the_same_rows(tmp_path, name):
    frame = pd.read_csv(write(tmp_path / "clean.csv", NUMBERS))
    path = tmp_path / name
    {
        ".tsv": lambda: frame.to_csv(path, sep="\t", index=False),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.set_axis([7, 3, 5]).to_parquet(path),
        ".xlsx": lambda: frame.to_excel(path, startrow=2, startcol=1, index=False),
        ".CSV": lambda: frame.to_csv(path),
    }[path.suffix]()
    got = read(path)
    assert (got.features.tolist(), got.labels) == (FEATURES, LABELS)
    assert got.description.columns == ("width", "leaf area")


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx", ".jsonl"])
def test_a_missing_value_is_a_gap_but_is_named_for_a_model_that_takes_none(tmp_path, suffix):
    frame = pd.DataFrame({"a": [1.0, None], "label": ["x", "y"]})
    path = tmp_path / f"t{suffix}"
    if suffix == ".jsonl":
        write(path, '{"a": 1, "label": "x"}\n{"label": "y"}\n')
    else:
        (frame.to_parquet if suffix == ".parquet" else frame.to_excel)(path, index=False)
    np.testing.assert_array_equal(read(path).features, [[1], [np.nan]])
    with pytest.raises(PerdureError, match="column 'a', is empty"):
        read(path, known=InputDescription("numbers", 1, "label", columns=("a",)))


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx", ".jsonl", ".npz"])
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, suffix):
    with pytest.raises(PerdureError, match=r"damaged|not one whole JSON object"):
        read(write(tmp_path / f"t{suffix}", NUMBERS))


def test_other_sheets_are_mentioned_and_can_be_chosen(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the data"])
    for name in ("May", "June"):
        sheet = book.create_sheet(name)
        sheet.append(["a", "label"])
        sheet.append([1, name])
    book.save(path := tmp_path / "t.xlsx")
    first = read(path)
    assert first.labels == ["May"]
    assert "'June'" in first.said
    assert read(path, sheet="June").labels == ["June"]
    with pytest.raises(PerdureError, match="Did you mean 'June'"):
        read(path, sheet="june")


def test_half_an_emoji_reaches_neither_the_encoder_nor_the_output(tmp_path, text_encoder):
    path = write(tmp_path / "t.jsonl", r'{"text": "lost\ud83d", "label": "x"}')
    got = read(path, encoder=text_encoder)
    assert got.cells == [["lost", "x"]]
    listed = read(["lost\ud83d"], known=got.description, label_use="ignored")
    np.testing.assert_array_equal(listed.features, got.features)


def test_curly_punctuation_gives_the_features_of_straight(text_encoder):
    texts = ['it\'s "lost" - where', "it’s “lost” – where"]
    straight, curly = read(texts, label_use="ignored", encoder=text_encoder).features
    np.testing.assert_array_equal(curly, straight)


def test_json_keys_may_come_in_any_order(tmp_path):
    records = [{"a": 1, "b": 2, "label": 7}, {"label": "7", "b": 4, "a": 3}]
    got = read(write(tmp_path / "t.jsonl", "\n".join(map(json.dumps, records))))
    assert (got.features.tolist(), got.labels) == ([[1, 2], [3, 4]], ["7", "7"])


def test_keys_in_another_case_are_one_column_unless_a_record_has_both(tmp_path):
    records = [{"Size": 1, "t": 2, "T": 3, "label": "x"}, {"size": 4, "T": 5, "LABEL": "y"}]
    for data in (records, write(tmp_path / "t.json", json.dumps(records))):
        np.testing.assert_array_equal(read(data).features, [[1, 2, 3], [4, np.nan, 5]])


@pytest.mark.parametrize("seed", range(40))
def test_any_table_that_pandas_writes_is_read_back(tmp_path, seed):
    choose, draw = random.Random(seed).choice, np.random.default_rng(seed)
    rows, width = choose([1, 5, 60]), choose([1, 2, 6])
    values = draw.normal(size=(rows, width)) * 10.0 ** draw.integers(-8, 9, width)
    words = ["a,b", "x;y", 'say "hi"', "two\nlines", "NA", "007", "tab\tbed", "é|ü", "#1", "'q'"]
    frame = pd.DataFrame(values, columns=[f"f{at}" for at in range(width)])
    frame.insert(choose(range(width + 1)), "label", [choose(words) for _ in range(rows)])
    frame.to_csv(
        path := tmp_path / "t.csv",
        sep=choose(",;\t|"),
        decimal=choose(".,"),
        index=choose([True, False]),
        lineterminator=choose(["\n", "\r\n"]),
        encoding=choose(["utf-8", "utf-8-sig"]),
    )
    got = read(path)
    np.testing.assert_array_equal(got.features, values)
    assert got.labels == frame["label"].tolist()


def test_mangled_tables_are_read_or_refused_but_never_crash(tmp_path):
    choose = random.Random(0)
    known = read(write(tmp_path / "clean.csv", NUMBERS)).description
    refused = 0
    for _ in range(400):
        content = list(NUMBERS)
        for _ in range(choose.randint(1, 4)):
            at = choose.randrange(len(content))
            content[at : at + choose.randint(0, 3)] = choose.choice([*',;\t"\n\r\0 .-e', "\ufeff"])
        try:
            got = read(
                write(tmp_path / "t.csv", "".join(content)), known=choose.choice([None, known])
            )
        except PerdureError:
            refused += 1
        else:
            assert len(got.features) == len(got.labels) == sum(got.usable)
            assert not np.isinf(got.features).any()
    assert 0 < refused < 400
