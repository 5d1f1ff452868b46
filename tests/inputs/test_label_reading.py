"""A label has one spelling, whichever format it came from."""

import numpy as np
import pandas as pd
import pytest

from inputs.samples import class_folders, read, write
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
def test_a_blank_label_names_its_place(blank):
    with pytest.raises(PerdureError, match="Item 1 has no label"):
        read(["one", "two"], labels=["a", blank])


@pytest.mark.parametrize(
    ("taught", "given"), [("cat", "Cat"), ("7", "7.0"), ("a b", "a_b"), ("d'Asti", "d’Asti")]
)
def test_a_label_that_nearly_spells_a_class_is_pointed_out(tmp_path, taught, given):
    got = read(table_of(tmp_path, [given]), classes=[taught])
    assert got.labels == [given]
    assert f"{taught!r} and {given!r}" in got.said


def test_a_sign_makes_another_label(tmp_path):
    assert read(table_of(tmp_path, ["-1", "1", "1-2", "12", "A", "A-"])).said == ""
