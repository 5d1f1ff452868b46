"""Numbers, categories, texts and pictures in any mix, from files and from memory."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import os
import random
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

from inputs.samples import noise, picture, read, write
from perdure.data.description import InputDescription
from perdure.data.memory_source import Inline
from perdure.data.tables.frames import is_mixed_frame
from perdure.errors import PerdureError
from perdure.features import Block
from perdure_runtime.cells import category_vector, cell_number

MIXED = "age,city,paid,label\n31,Oslo,yes,a\n,Lima,no,b\n45.5,,yes,a\n"
NAN = float("nan")


def vector(column, value):
    """The documented rule, written out with integers."""
    bits = int.from_bytes(hashlib.shake_256(f"{column}\0{value}".encode()).digest(4))
    return [(1 if bits >> shift & 1 else -1) / 32**0.5 for shift in range(31, -1, -1)]


FEATURES = [
    [age, *vector("city", city), *vector("paid", paid)]
    for age, city, paid in [(31, "oslo", "yes"), (NAN, "lima", "no"), (45.5, "", "yes")]
]


@pytest.fixture
def frame():
    return pd.read_csv(io.StringIO(MIXED))


@pytest.fixture
def known(tmp_path):
    return read(write(tmp_path / "first.csv", MIXED)).description


def is_mixed_table(got):
    np.testing.assert_allclose(got.features, FEATURES)
    return got.labels == ["a", "b", "a"]


def test_each_column_gives_its_block(tmp_path, known):
    assert is_mixed_table(read(write(tmp_path / "t.csv", MIXED)))
    assert known.blocks == (
        Block("numbers", 1, "age"),
        Block("category", 32, "city"),
        Block("category", 32, "paid"),
    )
    assert str(known) == "numbers (age); categories (city, paid), labelled by column 'label'"
    assert InputDescription.from_json(json.loads(json.dumps(known.to_json()))) == known


def test_new_values_change_no_width_and_two_sites_still_fit(tmp_path, known):
    path = write(
        tmp_path / "t.csv", "Age,City,Paid,label\nn/a,  New  YORK\u200b,NO,c\n1,3.0,NA,c\n"
    )
    expected = [
        [NAN, *vector("city", "new york"), *vector("paid", "no")],
        [1, *vector("city", "3"), *vector("paid", "")],
    ]
    np.testing.assert_allclose(read(path, known=known).features, expected)
    assert known.difference(read(path).description) is None
    other = read(path, category="age").description
    assert "'age' holds numbers in one, categories in the other" in known.difference(other)


FORMS = {
    "pandas": lambda frame: frame.set_axis(pd.Index([7, 3, 5], name="key")),
    "pandas with its own missing values": lambda frame: frame.convert_dtypes(),
    "float32 and categorical": lambda frame: frame.astype({"age": "f4", "city": "category"}),
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": lambda frame: pa.Table.from_pandas(frame.set_axis(pd.Index([7, 3, 5], name="key"))),
    "records": lambda frame: frame.to_dict("records"),
    "records that omit keys": lambda frame: [
        {key: value for key, value in record.items() if value == value}
        for record in frame.to_dict("records")
    ],
    "a dictionary of columns": lambda frame: frame.to_dict("list"),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_in_memory_gives_the_features_of_its_file(frame, known, form):
    assert is_mixed_table(read(FORMS[form](frame)))
    assert is_mixed_table(read(FORMS[form](frame), known=known))
    assert is_mixed_table(read(FORMS[form](frame.drop(columns="label")), labels=frame["label"]))


def test_rows_without_names_are_the_inputs_in_order(frame, known):
    cells = frame.drop(columns="label").to_numpy()
    for rows in (cells, cells.tolist()):
        assert is_mixed_table(read(rows, labels=frame["label"], known=known))
    with pytest.raises(PerdureError, match="2 values, but the model takes"):
        read([[1, "x"]], known=known, label_use="ignored")
    with pytest.raises(PerdureError, match="3 items but 2 labels"):
        read(cells, labels=["a", "b"])


def test_an_array_is_features():
    x = np.array([[1.0, 2], [NAN, 4]])
    got = read(x, labels=np.array([7, 8]))
    np.testing.assert_array_equal(got.features, x)
    assert got.labels == ["7", "8"]
    assert read([[5, None]], known=got.description, label_use="ignored").usable == [True]
    with pytest.raises(PerdureError, match=r"x\[1, 0\] is nan"):
        read(x, known=InputDescription("numbers", 2), label_use="ignored")


def test_a_model_of_bare_arrays_takes_a_table_of_as_many_numbers(tmp_path):
    path, bare = write(tmp_path / "t.csv", "id,n,label\n7,1,x\n"), InputDescription("numbers", 2)
    assert read(path, known=bare, number="id").description.columns == ("id", "n")
    with pytest.raises(PerdureError, match="1 columns to classify by, but the model takes 2"):
        read(path, known=bare)


def test_an_estimator_gets_a_row_for_every_row_and_no_label_is_taken(frame):
    taught = read(frame, labels=["x"] * len(frame))
    description, x = taught.description, taught.features
    assert [column.name for column in description.inputs] == ["age", "city", "paid", "label"]
    np.testing.assert_allclose(x[:, :65], FEATURES)
    np.testing.assert_array_equal(
        read(frame[::-1], known=description, label_use="ignored").features, x[::-1]
    )
    assert [is_mixed_frame(one) for one in (frame, frame[["age"]], x)] == [True, False, False]


def test_packed_files_arrays_and_parts_are_read(tmp_path, frame):
    paths = [
        write(tmp_path / f"t.csv.{name}", module.compress(MIXED.encode()))
        for name, module in (("gz", gzip), ("bz2", bz2), ("xz", lzma))
    ]
    paths += [tmp_path / name for name in ("t.json", "t.jsonl.gz", "named.parquet", "parts")]
    frame.to_json(paths[-4], orient="records", indent=2)
    frame.to_json(paths[-3], orient="records", lines=True)
    frame.set_axis(pd.Index([7, 3, 5], name="key")).to_parquet(paths[-2])
    write(paths[-1] / "_SUCCESS", "")
    frame[:1].to_parquet(paths[-1] / "0.parquet")
    frame[1:].to_parquet(paths[-1] / "1.parquet")
    assert [path.name for path in paths if not is_mixed_table(read(path))] == []
    frame.to_parquet(tmp_path / "by-label", partition_cols=["label"])
    assert read(tmp_path / "by-label").labels == ["a", "a", "b"]
    with pytest.raises(PerdureError, match="damaged or cut short"):
        read(write(paths[0], paths[0].read_bytes()[:-12]))


@pytest.mark.parametrize("form", ["to_csv", "to_json", "to_parquet"])
def test_standard_input_is_read_and_its_copy_removed(tmp_path, monkeypatch, frame, form):
    content = getattr(frame, form)(**{"orient": "records"} if form == "to_json" else {})
    content = content if isinstance(content, bytes) else content.encode()
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(content)))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert is_mixed_table(read("-"))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    threading.Thread(target=pipe.write_text, args=[MIXED], daemon=True).start()
    assert is_mixed_table(read(pipe))


def table_of(tmp_path, **columns):
    rows = max(map(len, columns.values()))
    labels = random.Random(0).choices("xy", k=rows)
    filler = [at % 7 for at in range(rows)]
    pd.DataFrame({"n": filler, "label": labels} | columns).to_csv(tmp_path / "t.csv", index=False)
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("c", ["yes", "no", "yes"], "category"),
        ("c", ["United States of America"] * 3 + ["Peru"], "category"),
        ("c", ["where is my card", "it has not come yet"], "text"),
        ("c", ["我的银行卡在哪里呢请问", "我想要退款可以吗谢谢"], "text"),
        ("c", ["where is the card I ordered"] * 4, "text"),
        ("c", ["15 Jan 2024", "February 3, 2024"], None),
        ("c", ["1 days 00:00:00", "12:30:00"], None),
        ("c", ["$10.50", "?", "3"], "number"),
        ("c", ["10/Sep/25 1:10 PM", "Wed Sep 10 13:10:00 +0000 2025", "2025年9月10日"], None),
        ("c", ["Wed, 10 Sep 2025 13:10:00 GMT", "Sep 10th, 2025 at 1:10 pm CEST"], None),
        ("c", ["2025-09-10T13:10:00.123Z", "10.09.2025 13:10", "1:10 PM"], None),
        ("c", ["10/Okt/25 1:10 PM", "3/déc./25"], None),
        ("c", ["May", "16:9", "1:1"], "category"),
        ("c", ["15 Jan 2024 my card was lost", "3 May 2024 it has not come"], "text"),
        ("text", ["1", "4711"], "text"),
        ("sentence", ["12", "36"], "number"),
        ("c", ["2", "4", "5more"] * 3, "either"),
        ("c", ["", ""], "either"),
        ("c", [f"T-{at}" for at in range(40)], None),
        ("c", ["[1, 2]", '{"a": 1}'], None),
    ],
)
def test_a_role_is_worked_out_and_an_unused_column_named(tmp_path, text_encoder, name, cells, role):
    encoder = text_encoder if role == "text" else None
    got = read(table_of(tmp_path, **{name: cells}), encoder=encoder)
    assert got.roles.get(name) == role
    assert (repr(name) in got.said) == (role is None)


def test_a_column_that_starts_empty_takes_numbers_and_words_later(tmp_path):
    known = read(write(tmp_path / "a.csv", "n,c,label\n1,,x\n")).description
    got = read(write(tmp_path / "b.csv", "n,c,label\n1,2.5,x\n2,red,y\n"), known=known)
    np.testing.assert_allclose(
        got.features, [[1, 2.5, *vector("c", "")], [2, NAN, *vector("c", "red")]]
    )


def test_a_flag_sets_a_role_in_the_first_lesson_only(tmp_path, known):
    path = table_of(tmp_path, user_id=[5, 9], zip=[1010, 2020])
    got = read(path, number="user_id", category=["zip"])
    assert got.roles == {"n": "number", "user_id": "number", "zip": "category"}
    with pytest.raises(PerdureError, match="two roles"):
        read(path, number="zip", category="zip")
    with pytest.raises(PerdureError, match="first lesson fixed the roles"):
        read(tmp_path / "first.csv", known=known, category="age")


def test_a_column_that_restates_the_label_is_left_out_even_in_a_sorted_table(tmp_path):
    labels = ["x"] * 3000 + ["y"] * 3000
    code = [int(label == "x") for label in labels]
    path = table_of(tmp_path, label=labels, code=code, nearly=[*code[:-1], 1])
    got = read(path)
    assert list(got.roles) == ["n", "nearly"]
    assert "only restate the label" in got.said
    assert got.said.endswith("(1): 'code'.")
    assert read(path, known=got.description).said == ""
    assert list(read(path, category="code").roles) == ["n", "code", "nearly"]
    one_class = read(table_of(tmp_path, label=["x"] * 9, copy=["x"] * 9, site=["Oslo"] * 9))
    assert list(one_class.roles) == ["n", "site"]


def test_a_few_rows_or_the_only_input_are_not_taken_for_a_leak(tmp_path):
    assert "plan" in read(table_of(tmp_path, label=[*"xxyy"], plan=[*"aabb"])).roles
    assert list(read([{"plan": one, "label": one} for one in "xy" * 9]).roles) == ["plan"]


TWO_TEXTS = "title,body,label\nmy card is lost,where is the money,x\n,it is a transfer,y\n,,y\n"


def test_each_text_has_its_own_block_which_is_zero_when_it_is_empty(tmp_path, text_encoder):
    texts = ["my card is lost", "where is the money", "it is a transfer"]
    one, two, three = read(texts, label_use="ignored", encoder=text_encoder).features
    path = write(tmp_path / "t.csv", TWO_TEXTS)
    for flags in ({}, {"text": ["title", "body"]}):
        got = read(path, encoder=text_encoder, **flags)
        np.testing.assert_allclose(got.features, [[*one, *two], [*0 * one, *three]], atol=1e-6)
        assert got.usable == [True, True, False]
    only_body = read(path, encoder=text_encoder, text="body")
    assert only_body.description.text == "body"
    assert "'title'" in only_body.said


def test_columns_beside_a_text_are_named_with_their_values(tmp_path, text_encoder):
    rows = "text,label,answer,label_name\nmy card,x,accept,ex\nlost,y,reject,why\n"
    first = read(write(tmp_path / "t.csv", rows), encoder=text_encoder)
    assert first.roles == {"text": "text", "answer": "category"}
    assert "'answer' (accept, reject)" in first.said
    assert "'label_name'" in first.said
    whole = read([{"text": "lost", "answer": None}], known=first.description, label_use="ignored")
    for texts_alone in (["lost"], write(tmp_path / "new.csv", "text\nlost\n")):
        got = read(texts_alone, known=first.description, label_use="ignored")
        np.testing.assert_allclose(got.features, whole.features, atol=1e-6)
        assert "'answer'" in got.said


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet", "t.csv", None])
def test_every_empty_text_keeps_its_row_for_predicting(tmp_path, text_encoder, name):
    known = read(["lost"], labels=["x"], encoder=text_encoder).description
    frame = pd.DataFrame({"text": [None, "lost", "", None]})
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv", index=False)
    got = read(tmp_path / name if name else frame["text"], known=known, label_use="ignored")
    assert got.usable == [False, True, False, False]


def test_nothing_to_predict_is_no_mistake_and_one_string_gets_a_hint(known, text_encoder):
    assert read([], known=known, label_use="ignored").usable == []
    assert read([None], known=known, label_use="ignored").usable == [False]
    with pytest.raises(PerdureError, match=r"in a list: \['where is my card'\]"):
        read("where is my card", label_use="ignored")


@pytest.fixture
def pictures(tmp_path, timm_encoder):
    paths = [picture(tmp_path / "set" / "images" / f"p{at}.png", at) for at in range(2)]
    return paths, read(paths, labels=["x", "y"], encoder=timm_encoder)


@pytest.mark.parametrize("name", ["images/p%d.png", "images\\p%d.png", "p%d.png", "p%d"])
def test_pictures_are_labelled_by_a_table(tmp_path, timm_encoder, pictures, name):
    path = write(tmp_path / "set" / "list.csv", f"file_name,label\n{name % 0},x\n{name % 1},y\n")
    for data in (path, path.parent):
        got = read(data, encoder=timm_encoder)
        np.testing.assert_allclose(got.features, pictures[1].features, atol=1e-5)
        assert got.labels == ["x", "y"]
        assert got.description.difference(pictures[1].description) is None
    sheet = write(tmp_path / "sheet.csv", f"path,label,guess\n{pictures[0][0]},z,x\n")
    for known in (got.description, pictures[1].description):
        assert read(sheet, known=known).labels == ["z"]
    with pytest.raises(PerdureError, match=r"'set' .* is not a picture's file"):
        read(write(sheet, "path,label\nset,z\n"), known=known)


def test_names_with_no_files_are_pointed_out(tmp_path, text_encoder):
    path = write(tmp_path / "t.csv", "image_name,target\nIMG_1,0\nIMG_2,1\n")
    assert "no such picture" in read(path, encoder=text_encoder).said


def test_pictures_in_memory_give_the_features_of_their_files(pictures):
    paths, first = pictures
    forms = [
        [Image.open(path) for path in paths],
        Inline([path.read_bytes() for path in paths]),
        np.stack([noise(0), noise(1)]),
    ]
    for data in forms:
        got = read(data, known=first.description, label_use="ignored")
        np.testing.assert_allclose(got.features, first.features, atol=1e-5)
    assert read(Image.open(paths[0]), known=first.description, label_use="ignored").usable == [True]


def test_a_picture_mixes_with_a_text_and_a_number(pictures, timm_encoder, text_encoder):
    paths, first = pictures
    records = [
        {"photo": photo, "text": "lost", "n": 1, "label": "x"}
        for photo in (paths[0], None, "gone.png", paths[1].read_bytes())
    ]
    got = read(records, encoder=text_encoder, image_encoder=timm_encoder)
    assert got.roles == {"photo": "image", "text": "text", "n": "number"}
    assert got.usable == [True, True, False, True]
    expected = np.insert(first.features, 1, 0, axis=0)
    np.testing.assert_allclose(got.features[:, : expected.shape[1]], expected, atol=1e-5)
    assert InputDescription.from_json(got.description.to_json()) == got.description

    for data, known in (([str(paths[0])], first), ([records[0] | {"photo": str(paths[0])}], got)):
        with pytest.raises(PerdureError, match="as its bytes"):
            read(Inline(data), known=known.description, label_use="ignored")


def test_a_table_with_no_header_is_noticed_and_can_be_read(tmp_path):
    path = write(tmp_path / "t.csv", "1.5,red,0\n2.5,blue,1\n3.5,red,0\n")
    with pytest.raises(PerdureError, match=r"Row 1 .* --no-header"):
        read(path, label="0")
    first = read(path, label=2, no_header=True)
    assert (first.roles, first.labels) == ({"0": "number", "1": "category"}, ["0", "1", "0"])
    for later in (path, write(tmp_path / "new.csv", "1.5,red\n2.5,blue\n3.5,red\n")):
        got = read(later, known=first.description, label_use="ignored")
        np.testing.assert_array_equal(got.features, first.features)
    numbered = write(tmp_path / "pandas.csv", "0,1,2\n1.5,red,0\n")
    assert read(numbered, label="2").labels == ["0"]


def test_quotes_in_a_tsv_file_lose_no_row(tmp_path):
    def cells(rows, **options):
        path = write(tmp_path / "t.tsv", f"label\tc\n{rows}")
        return [cell for _, cell in read(path, category="c", **options).cells]

    assert cells('x\t"Fast" they said\ny\tok\n') == ['"Fast" they said', "ok"]
    assert cells('x\t"two\nlines"\ny\t"a ""b"""\n') == ["two\nlines", 'a "b"']
    both = 'x\t"open\ny\tmiddle\ny\t24"\n'
    with pytest.raises(PerdureError, match=r"3 rows if .* but 1 if"):
        cells(both)
    assert cells(both, quotes="literal") == ['"open', "middle", '24"']
    assert cells(both, quotes="csv") == ["open\ny\tmiddle\ny\t24"]


@pytest.mark.parametrize("seed", range(10))
def test_the_runtime_reads_a_record_as_teaching_does(seed):
    choose = random.Random(seed).choice
    numbers = [1, -2.5, 1e-7, "3", " 4.5 ", "$6", "7%", "1,234.5", True, None, NAN, "", "N/A"]
    words = ["Red", "red ", "é", "e\u0301", 3, 3.0, "3.0", None, "", "null", False, "a b"]
    records = [{"N": choose(numbers), "A_b": choose(words)} for _ in range(20)]
    got = read(records, label_use="ignored", number="N", category="A_b")
    expected = [[cell_number(r["N"]), *category_vector("A_b", r["A_b"], 32)] for r in records]
    np.testing.assert_array_equal(got.features, expected)


def test_a_damaged_mixed_description_is_refused(known):
    stored = known.to_json()
    number, city, paid = stored["mixed"]
    wrong = [{"role": "text"}, {"role": "date"}, {"width": 31}, {"width": 40}, {"role": "either"}]
    for change in wrong:
        with pytest.raises(PerdureError, match="damaged"):
            InputDescription.from_json(stored | {"mixed": [number, city | change, paid]})
