import json
import random
import zipfile

import numpy as np
import pytest

from inputs.samples import read, write
from perdure.data.description import InputDescription
from perdure.errors import PerdureError


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["float16", ">f4", "float64", "int32", "uint8", "bool"])
def test_blocks_add_up_to_what_numpy_loads(tmp_path, save, order, dtype):
    draw = np.random.default_rng(0)
    largest = 2**30 if dtype == "int32" else 200
    x = np.asarray(draw.uniform(0, largest, (2100, 3)), dtype, order=order)
    y = draw.integers(-1, 5, 2100)
    save(path := tmp_path / "t.npz", X=x, y=y)
    got = read(path)
    np.testing.assert_array_equal(got.features, np.load(path)["X"])
    assert got.labels == [str(label) for label in y]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_labels_that_need_pickle_are_refused_unread(tmp_path):
    np.savez(path := tmp_path / "t.npz", x=[[1.0]], y=np.array([Trap(tmp_path / "ran")]))
    with pytest.raises(PerdureError, match=r"pickle.*dtype=str"):
        read(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, r"x\[1, 0\] is nan"),
        ({"x": [[1.0], [np.inf]], "y": [0, 1]}, r"x\[1, 0\] is inf"),
        ({"x": [[1.0], [2.0]], "y": [0, np.nan]}, r"y\[1\] has no label"),
        ({"x": [[1.0], [2.0]], "y": [0]}, "one label for each of the 2 rows"),
        ({"x": [[1.0], [2.0]], "y": np.eye(2)}, "one-hot"),
        ({"x": [1.0, 2.0], "y": [0, 1]}, r"\[rows, features\]"),
        ({"x": [["a"]], "y": [0]}, "must hold numbers"),
        ({"x": np.zeros((0, 2)), "y": []}, "no rows"),
        ({"features": [[1.0]], "y": [0]}, "no array 'x'. It holds: features, y"),
        ({"x_train": [[1.0]], "y_train": [0]}, "perdure run"),
    ],
)
def test_wrong_arrays_are_refused_with_their_cause(tmp_path, arrays, message):
    np.savez(path := tmp_path / "t.npz", **arrays)
    with pytest.raises(PerdureError, match=message):
        read(path)


def test_features_of_another_width_or_origin_are_refused(tmp_path):
    def described(*columns):
        return InputDescription("numbers", len(columns), columns=columns)

    note = [json.dumps(described("a", "b").to_json())]
    np.savez(path := tmp_path / "t.npz", x=[[1, 2]], y=[0], description=note)
    assert read(path).description == described("a", "b")
    with pytest.raises(PerdureError, match="feature 1 is the column 'b' in one, 'a' in the other"):
        read(path, known=described("b", "a"))
    with pytest.raises(PerdureError, match="2 features in a row, but 1"):
        read(path, known=described("a"))


def test_a_header_cannot_claim_more_than_the_file_holds(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**12, 100)}
    with zipfile.ZipFile(path := tmp_path / "t.npz", "w") as file, file.open("x.npy", "w") as x:
        np.lib.format.write_array_header_1_0(x, header)
    with pytest.raises(PerdureError, match="not as long as its header says"):
        read(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_cut_or_flipped_file_is_refused_or_unchanged(tmp_path, save):
    x = np.random.default_rng(0).normal(size=(200, 4))
    save(path := tmp_path / "t.npz", x=x, y=np.arange(200))
    whole, choose = path.read_bytes(), random.Random(0)
    for trial in range(200):
        damaged = bytearray(whole)
        at = choose.choice([choose.randrange(len(whole)), choose.randrange(-150, 200)])
        damaged[at] ^= 1 << choose.randrange(8)
        try:
            got = read(write(path, bytes(damaged) if trial % 4 else whole[:at]))
        except PerdureError:
            continue
        np.testing.assert_array_equal(got.features, x)
        assert got.labels == [str(row) for row in range(200)]
