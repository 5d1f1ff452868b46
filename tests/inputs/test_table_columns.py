"""Which columns are used, in a first lesson and in later ones."""

import json

import numpy as np
import pytest

from inputs.samples import read, write
from perdure.data.description import InputDescription
from perdure.errors import PerdureError


@pytest.fixture
def known(tmp_path):
    first = read(write(tmp_path / "first.csv", "leaf_area,height,kind\n1,2,oak\n"), label="kind")
    return InputDescription.from_json(json.loads(json.dumps(first.description.to_json())))


def test_columns_are_chosen_by_their_stored_names(tmp_path, known):
    path = write(tmp_path / "t.csv", "Kind,age,HEIGHT,Leaf Area\nelm,9,20,10\n")
    got = read(path, known=known)
    assert (got.features.tolist(), got.labels) == ([[10, 20]], ["elm"])
    assert got.description == known
    assert "'age'" in got.said


def test_a_missing_column_is_named(tmp_path, known):
    with pytest.raises(PerdureError, match="lacks the column 'height'"):
        read(write(tmp_path / "t.csv", "leaf_area,age,kind\n1,2,oak\n"), known=known)


def test_only_predicting_does_without_labels(tmp_path, known):
    path = write(tmp_path / "t.csv", "note,height,leaf_area\n=1+1,2,1\n")
    got = read(path, known=known, label_use="ignored")
    assert (got.header, got.cells) == (("note", "height", "leaf_area"), [["=1+1", "2", "1"]])
    assert got.features.tolist() == [[1, 2]]
    with pytest.raises(PerdureError, match="lacks the label column 'kind'"):
        read(path, known=known)


@pytest.mark.parametrize(
    ("name", "cell"),
    [("id", "7"), ("Sample ID", "7"), ("userId", "7"), ("date", "45000"), ("seen", "31.01.2024")],
)
def test_ids_and_dates_are_left_out_aloud(tmp_path, name, cell):
    got = read(write(tmp_path / "t.csv", f"{name},acid,label\n{cell},1,x\n"))
    assert got.description.columns == ("acid",)
    assert repr(name) in got.said


def test_a_column_that_counts_the_rows_is_pointed_out_and_can_be_ignored(tmp_path):
    rows = "".join(f"{at},{at % 3},x\n" for at in range(10))
    path = write(tmp_path / "t.csv", "sample,a,label\n" + rows)
    assert "'sample'" in read(path).said
    assert read(path, ignore=["Sample"]).description.columns == ("a",)


def test_a_row_of_totals_is_not_learnt_and_is_pointed_out_in_predictions(tmp_path, known):
    path = write(tmp_path / "t.csv", "kind,leaf_area,height\noak,1,2\nelm,3,4\nAverage,2,3\n")
    with pytest.raises(PerdureError, match=r"Row 4 .* summary"):
        read(path, known=known)
    assert "summary ('Average')" in read(path, known=known, label_use="ignored").said
    assert read(write(path, "a,label\n1,average\n2,good\n3,average\n")).labels[-1] == "average"


def test_the_label_cannot_also_be_an_input(tmp_path, known):
    with pytest.raises(PerdureError, match=r"'height' .* cannot be the label"):
        read(write(tmp_path / "t.csv", "leaf_area,height\n1,2\n"), known=known, label="height")


@pytest.mark.parametrize("option", [{"encoder": "resnet18"}, {"image_size": 8}, {"sheet": "May"}])
def test_an_option_that_would_do_nothing_is_refused(tmp_path, option):
    with pytest.raises(PerdureError, match="does not apply"):
        read(write(tmp_path / "t.csv", "a,label\n1,x\n"), **option)


def test_text_columns_are_inferred(tmp_path, text_encoder):
    single = write(tmp_path / "one.csv", "id,message,label\n1,my card,x\n")
    assert read(single, encoder=text_encoder).description.text == "message"
    double = write(tmp_path / "two.csv", "subject,message,label\nlost,where is my card,x\n")
    assert read(double, encoder=text_encoder).roles == {"subject": "category", "message": "text"}


def test_a_lone_column_of_texts_may_hold_commas_and_gaps(tmp_path, text_encoder):
    known = read(
        write(tmp_path / "a.csv", "text,label\nlost,x\n"), encoder=text_encoder
    ).description
    path = write(tmp_path / "b.csv", "text\nyes, please\n\nno, thanks\n")
    got = read(path, known=known, label_use="ignored")
    assert got.cells == [["yes, please"], [""], ["no, thanks"]]
    assert got.usable == [True, False, True]
    assert "Skipped empty texts (1): row 3" in got.said


def test_rows_keep_their_order_and_numbers_across_chunks(tmp_path):
    rows = [f"{at}.5,c{at % 7}" for at in range(5000)]
    got = read(write(tmp_path / "t.csv", "\n".join(["a,label", *rows])))
    np.testing.assert_array_equal(got.features[:, 0], np.arange(5000) + 0.5)
    assert got.labels == [f"c{at % 7}" for at in range(5000)]
    with pytest.raises(PerdureError, match="Row 5002 "):
        read(write(tmp_path / "t.csv", "\n".join(["a,label", *rows, "oops,c"])))


def test_a_mistyped_path_gets_the_nearest_one(tmp_path):
    write(tmp_path / "train.csv", "a,label\n1,x\n")
    with pytest.raises(PerdureError, match=r"Did you mean .*train\.csv"):
        read(tmp_path / "trian.csv")


def test_a_damaged_description_is_refused_or_harmless(known):
    encoder = {
        "name": "a/b",
        "revision": None,
        "weights": "0",
        "preprocessing": {},
        "image_size": 8,
    }
    images = {**known.to_json(), "kind": "images", "columns": None, "encoder": encoder}
    assert InputDescription.from_json(images).encoder.image_size == 8
    damaged = [None, {}, {**images, "extra": 1}, {**known.to_json(), "columns": ["a"]}]
    for wrong in ([[]], -1, 10**9, 1.5):
        damaged += [{**images, key: wrong} for key in images]
        damaged += [{**images, "encoder": {**encoder, key: wrong}} for key in encoder]
    damaged.append({**images, "encoder": {**encoder, "revision": "../../elsewhere"}})
    for stored in damaged:
        with pytest.raises(PerdureError, match="damaged"):
            InputDescription.from_json(stored)
