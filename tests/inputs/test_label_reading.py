"""A label has one spelling, whichever format it came from."""

import numpy as np
import pandas as pd
import pytest

from inputs.samples import class_folders, read, write
from perdure.data.memory_source import Inline
from perdure.errors import PerdureError


def table_of(tmp_path, labels):
    return write(tmp_path / "t.csv", "a,label\n" + "".join(f"1,{label}\n" for label in labels))


@pytest.mark.parametrize(
    "labels", [["NA", "None", "007", "7"], ["-1", "7", "1000000"], ["=1+1", "<b>", "nan", "null"]]
)
def test_labels_stay_as_they_were_typed(tmp_path, labels):
    got = read(table_of(tmp_path, labels))
    assert (got.labels, got.said) == (labels, "")


def test_seven_is_one_class_in_every_format(tmp_path, timm_encoder):
    paths = [table_of(tmp_path, [7]), write(tmp_path / "t.jsonl", '{"a": 1, "label": 7.0}')]
    for kind in ("int8", "int64", "float32", "float64", "str"):
        frame = pd.DataFrame({"a": [1], "label": np.array([7]).astype(kind)})
        paths += [tmp_path / f"{kind}{suffix}" for suffix in (".parquet", ".xlsx", ".npz")]
        frame.to_parquet(paths[-3])
        frame.to_excel(paths[-2], index=False)
        np.savez(paths[-1], x=[[1]], y=np.array([7]).astype(kind))
    assert {path.name: read(path).labels for path in paths} == {path.name: ["7"] for path in paths}
    folder = class_folders(tmp_path / "pictures", ["7"], each=1)
    assert read(folder, encoder=timm_encoder).labels == ["7"]


def test_composed_and_decomposed_accents_are_one_class(tmp_path, timm_encoder):
    spellings = ["caf\u00e9", "cafe\u0301"]
    np.savez(tmp_path / "t.npz", x=np.eye(2), y=spellings)
    assert set(read(table_of(tmp_path, spellings)).labels) == {"caf\u00e9"}
    assert set(read(tmp_path / "t.npz").labels) == {"caf\u00e9"}
    folder = class_folders(tmp_path / "pictures", spellings[1:])
    assert set(read(folder, encoder=timm_encoder).labels) == {"caf\u00e9"}


@pytest.mark.parametrize("blank", ["", " ", None, float("nan")])
def test_a_blank_label_skips_its_row_and_is_refused_in_a_request(blank):
    got = read(np.eye(2), labels=["a", blank])
    assert (got.labels, got.said) == (["a"], "Skipped rows that have no label yet (1): row 1.")
    with pytest.raises(PerdureError, match="Item 1 has no label"):
        read(Inline(["one", "two"]), labels=["a", blank])


def test_spellings_are_one_class_under_the_commonest_or_the_models(tmp_path):
    path = table_of(tmp_path, ["stay.", *["Stay"] * 9, " STAY ", "\uff33tay", "go"])
    got = read(path)
    assert got.labels == ["Stay"] * 12 + ["go"]
    assert "'stay.' as 'Stay'" in got.said
    assert set(read(path, classes=["stay"]).labels) == {"stay", "go"}
    assert set(read(path, classes={"remain": "remain", "stay": "remain"}).labels) == {
        "remain",
        "go",
    }
    several = read(np.eye(2), labels=[["Late", "late"], ["late"]], multi_label=True)
    assert several.labels == [("late",)] * 2


@pytest.mark.parametrize(("labels", "classes"), [(["Us", "US"] * 3, []), (["A"], ["a"])])
def test_two_common_spellings_or_two_letters_ask_for_a_flag(tmp_path, labels, classes):
    path = table_of(tmp_path, labels)
    with pytest.raises(PerdureError, match=r"--spellings merge .* --spellings keep"):
        read(path, classes=classes)
    assert read(path, classes=classes, spellings="keep").labels == labels
    assert set(read(path, classes=classes, spellings="merge").labels) == {[*classes, *labels][0]}


def test_a_model_that_holds_both_spellings_keeps_them(tmp_path):
    got = read(table_of(tmp_path, ["Cat", "cat"] * 3), classes=["cat", "Cat"])
    assert (got.labels, got.said) == (["Cat", "cat"] * 3, "")
    with pytest.raises(PerdureError, match=r"'CAT' .* may be the class 'Cat' or 'cat'"):
        read(table_of(tmp_path, ["CAT"]), classes=["cat", "Cat"])


@pytest.mark.parametrize(("taught", "given"), [("a b", "a_b"), ("d'Asti", "d’Asti")])
def test_a_label_that_nearly_spells_a_class_is_pointed_out(tmp_path, taught, given):
    got = read(table_of(tmp_path, [given]), classes=[taught])
    assert got.labels == [given]
    assert f"{taught!r} and {given!r}" in got.said


def test_a_sign_makes_another_label(tmp_path):
    assert read(table_of(tmp_path, ["-1", "1", "1-2", "12", "A", "A-"])).said == ""


@pytest.mark.parametrize(
    ("given", "classes", "expected"),
    [
        (["0.0", "1.0"], [], ["0", "1"]),
        (["1.0", "1.5"], [], ["1.0", "1.5"]),
        (["1.0", "1.5"], ["1"], ["1", "1.5"]),
        (["1.0", "1"], [], ["1.0", "1"]),
        (["0.0", "1.0"], ["0.0", "1.0"], ["0.0", "1.0"]),
    ],
)
def test_whole_numbers_written_as_floats_are_the_same_classes(tmp_path, given, classes, expected):
    assert read(table_of(tmp_path, given), classes=classes).labels == expected


SEVERAL = [("a", "b c"), (), ("b c",)]


def test_a_list_of_one_is_its_label_and_a_longer_one_points_to_multi_label(tmp_path):
    assert read([{"a": 1, "label": ["x"]}, {"a": 2, "label": "[PAD]"}]).labels == ["x", "[PAD]"]
    for label in (["x", "y"], "[x, y]", {"choices": ["x", "y"]}, [{"value": 1}]):
        with pytest.raises(PerdureError, match=r"Row 0 .*--multi-label"):
            read([{"a": 1, "label": label}])


@pytest.mark.parametrize(
    "cells",
    [
        ["b c|a", "[]", "b c"],
        ["a; b c", "[]", "b c;"],
        ["a,b c,a", "[]", "b c"],
        ["[a, b c]", "[]", "[b c]"],
        ["b c#a", "[]", "b c"],
        ['{"choices": ["a", "b c"]}', "[]", "b c"],
        [["a", "b c"], [], ["b c"]],
        [np.array(["a", "b c"]), np.array([], str), np.array(["b c"])],
    ],
)
def test_several_labels_are_read_from_every_format(tmp_path, cells):
    frame = pd.DataFrame({"n": [1, 2, 3], "labels": cells})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    for data in (frame, *tmp_path.iterdir()):
        first = read(data, multi_label=True)
        assert first.labels == read(data, known=first.description).labels == SEVERAL
    assert read(np.eye(3), labels=cells, multi_label=True).labels == SEVERAL


def test_columns_of_0_and_1_are_labels_and_more_may_arrive(tmp_path):
    path = write(tmp_path / "t.csv", "n,a,b c,flag\n2.5,1,1,0\n3,0,,1\n4,0.0,TRUE,1\n")
    assert "'a', 'b c', 'flag'" in read(path, multi_label=True).said
    first = read(path, multi_label=True, label=["a", "b c"])
    assert (first.labels, list(first.roles)) == (SEVERAL, ["n", "flag"])
    later = write(tmp_path / "later.csv", "n,flag,a,new\n1,1,0,1\n")
    assert read(later, known=first.description).labels == [("new",)]
    marks = pd.DataFrame({"a": [1, 0, 0], "b c": [True, False, True]})
    assert read(np.eye(3), labels=marks, multi_label=True).labels == SEVERAL
    assert read(np.eye(2), labels=[[1, 0], [1, 1]], multi_label=True).labels == [("0",), ("0", "1")]
    with pytest.raises(PerdureError, match=r"Row 2 .* '2.5' for the label 'n'"):
        read(path, multi_label=True, label=["a", "n"])
    with pytest.raises(PerdureError, match="need a multi-label model"):
        read(path, label=["a", "b c"])
    with pytest.raises(PerdureError, match="set up with one label"):
        read(path, multi_label=True, known=read(path, label="a").description)


def test_weights_are_remembered_and_never_a_feature(tmp_path):
    path = write(tmp_path / "t.csv", "n,w,label\n1,2,x\n2,0,y\n3,0.5,z\n")
    first = read(path, weight="w")
    beside = read([[1], [2], [3]], labels=["x", "y", "z"], weights=[2, 0, 0.5])
    for got in (first, read(path, known=first.description), beside):
        assert got.features.tolist() == [[1], [3]]
        assert (got.labels, got.weights) == (["x", "z"], [2, 0.5])
    assert read(path, known=first.description, label_use="ignored").usable == [True] * 3


@pytest.mark.parametrize(
    ("cell", "message"), [("-1", "weight -1"), ("", "no weight"), ("x", "'x'")]
)
def test_a_bad_weight_names_its_row(tmp_path, cell, message):
    with pytest.raises(PerdureError, match=f"Row 3 .*{message}"):
        read(write(tmp_path / "t.csv", f"n,w,label\n1,1,x\n2,{cell},y\n"), weight="w")


@pytest.mark.parametrize(
    "sheet",
    [
        "n,input_label,label,confidence,label_2,confidence_2\n"
        "1,a,'+ve,0.9,b,0.1\n2,b,unknown,0.5,b,0.4\n3,b,b,0.8,a,0.1\n",
        "n,label,confidence,because,example_1,example_1_label\n1,'+ve,1,n,4,b\n2,,1,n,4,b\n3,b,1,n,4,b\n",
        "n,input_label,label,time,source,by,replaced\n1,a,'+ve,t,s,person,\n2,a,,,,,\n3,a,b,t,s,person,a\n",
        "n,label,guess,group,group_size,novelty\n1,'+ve,b,1,4,0.5\n2,,b,1,4,0.6\n3,b,a,2,1,0.7\n",
    ],
)
def test_a_reviewed_sheet_adds_neither_classes_nor_features(tmp_path, sheet):
    path = write(tmp_path / "t.csv", sheet)
    for known in (None, read(write(tmp_path / "first.csv", "n,label\n1,b\n")).description):
        got = read(path, known=known)
        assert (got.features.tolist(), got.labels) == ([[1], [3]], ["+ve", "b"])
        assert "no label yet (1): row 3" in got.said


def test_rows_with_no_label_are_skipped(tmp_path):
    got = read(table_of(tmp_path, ["x", "", "unknown"]))
    assert (got.labels, got.usable) == (["x", "unknown"], [True, False, True])


@pytest.mark.parametrize("form", [list, np.array, lambda row: np.array(row, float)])
def test_vectors_of_0_and_1_have_a_class_for_each_position(tmp_path, form):
    vectors = [form(row) for row in ([1, 0, 0], [0, 0, 1], [1, 1, 0])]
    frame = pd.DataFrame({"n": [1, 2, 3], "label": vectors})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, *tmp_path.iterdir()):
        assert read(data, multi_label=True).labels == [("0",), ("2",), ("0", "1")]
    assert read(frame[:2]).labels == ["0", "2"]
    numbered = read(np.eye(2), labels=[[0, 2], [1, 0]], multi_label=True)
    assert numbered.labels == [("0", "2"), ("0", "1")]


def test_a_hash_that_may_be_part_of_a_name_asks_for_a_flag(tmp_path):
    assert read(table_of(tmp_path, ["C#", "C", "#1"]), multi_label=True).labels[0] == ("C#",)
    path = table_of(tmp_path, ["FOOD#PRICE", "FOOD#TASTE"])
    with pytest.raises(PerdureError, match=r"Row 2 .*--label-separator"):
        read(path, multi_label=True)
    assert read(path, multi_label=True, label_separator="#").labels[0] == ("FOOD", "PRICE")
    assert read(path, multi_label=True, label_separator="none").labels[0] == ("FOOD#PRICE",)
    assert read(path).labels[0] == "FOOD#PRICE"
    with pytest.raises(PerdureError, match=r"Row 4 .* joins other labels.*--multi-label"):
        read(table_of(tmp_path, ["a", "b", "a#b"]))


def test_an_empty_cell_is_not_labelled_and_an_empty_list_has_no_labels():
    records = [{"n": at, "label": one} for at, one in enumerate([["a"], None, [], [], [], ["b"]])]
    got = read(records, multi_label=True)
    assert got.labels == [("a",), (), (), (), ("b",)]
    assert "--skip-empty leaves them out. Such rows: 3 of 5." in got.said
    assert read(records, multi_label=True, skip_empty=True).labels == [("a",), ("b",)]
    with pytest.raises(PerdureError, match=r"Row 2 .*--multi-label.*--skip-empty"):
        read(records)
    first = read(records, skip_empty=True)
    assert first.labels == read(records, known=first.description).labels == ["a", "b"]
