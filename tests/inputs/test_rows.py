"""Typed rows, and what identifies each."""

import hashlib
import struct

import numpy as np
import pandas as pd
import pytest

from inputs.samples import picture, read, write
from perdure.data.options import ReadOptions
from perdure.data.rows import Request, Rows
from perdure.data.sources import read_source
from perdure.errors import PerdureError


def test_an_identity_is_the_numbers_then_the_hashes_then_the_id(tmp_path):
    path = picture(tmp_path / "p.png")
    record = {"text": " it’s lost ", "n": 0.5, "photo": path, "key": 17, "label": "x"}
    source = read_source([record], Request(ReadOptions(id="key"), None, "required"))
    hashes = (hashlib.sha256(one).digest() for one in (b"it's lost", path.read_bytes()))
    assert source.identities(next(source.rows())) == [
        struct.pack("<d", 0.5) + b"".join(hashes) + b"17"
    ]


def test_an_id_is_remembered_never_a_feature_and_needed_only_for_teaching(tmp_path):
    table = "key,n,label\n7,1,x\n12345678901234567891,1,x\n"
    first = read(write(tmp_path / "t.csv", table), id="key")
    known = first.description
    assert (first.features.tolist(), known.identifies_rows) == ([[1], [1]], True)
    records = [{"key": key, "n": 1, "label": "x"} for key in (7.0, 12345678901234567891)]
    assert read(records, known=known).identities == first.identities
    assert len(set(first.identities)) == 2
    without = write(tmp_path / "u.csv", "n,label\n1,x\n")
    assert not read(without).description.identifies_rows
    assert read(without, known=known).labels == ["x"]
    with pytest.raises(PerdureError, match="lacks the column 'key'"):
        read_source(without, Request(ReadOptions(), known, "required", teaching=True))
    with pytest.raises(PerdureError, match=r"Row 2 .* has no id"):
        read(write(without, "key,n,label\n,1,x\n"), known=known)


def test_taking_rows_keeps_every_field_aligned():
    rows = Rows.of_features(np.eye(3), ["a", None, "c"], np.array([1, 1, 2.0]))
    for taken in (rows.take(rows.usable), rows.take([0, 2])):
        assert (taken.positions.tolist(), list(taken.cells)) == ([0, 2], [["0"], ["2"]])
        assert (taken.labels, taken.weights.tolist()) == (["a", "c"], [1, 2])
        np.testing.assert_array_equal(taken.block, np.eye(3)[::2])
    assert len(rows.take([])) == 0


def test_a_frames_numbers_are_not_parsed_from_text(monkeypatch):
    frame = pd.DataFrame({"a": [0.1, None], "b": [3, 4], "label": ["x", "y"]})
    monkeypatch.delattr("perdure.data.numerals.NumberReader._read_text")
    np.testing.assert_array_equal(read(frame).features, [[0.1, 3], [np.nan, 4]])


def test_one_empty_text_among_others_is_an_unusable_row():
    source = read_source(["lost", " ", None], Request(ReadOptions(), None, "ignored"))
    with pytest.warns(match=r"empty texts \(2\): item 1, item 2"):
        assert [rows.usable.tolist() for rows in source.rows()] == [[True, False, False]]
