"""Mixed tables, several labels and weights, from the flags through to the answers."""

import hashlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from inputs import tiny_encoders
from inputs.samples import picture, write

from perdure import Model
from perdure.core.record import row_keys
from perdure.data.memory_source import Inline
from perdure.data.options import ReadOptions
from perdure.encoders.featuriser import open_source

pytestmark = pytest.mark.filterwarnings("ignore::perdure.PerdureWarning")


def shoppers(seed, rows=120):
    """The class shows in `plan`, or else in `age`, and never in `zip`."""
    draw = np.random.default_rng(seed)
    leaves, hidden = draw.random((2, rows)) < [[0.5], [0.3]]
    return pd.DataFrame(
        {
            "age": np.where(hidden, 60 - 40 * leaves + draw.normal(size=rows), np.nan).round(1),
            "plan": np.where(hidden, None, np.where(leaves, "trial", "yearly")),
            "zip": draw.choice([1010, 2020, 3030], rows),
            "label": np.where(leaves, "leaves", "stays"),
        }
    )


def test_a_mixed_table_is_taught_class_by_class_with_its_roles_said_once(perdure):
    said = []
    for name, lesson in shoppers(0).groupby("label"):
        lesson.to_csv(f"{name}.csv.gz", index=False)
        flags = [] if said else ["--category", "zip", "--width", 256]
        said.append(perdure("learn", "m.perdure", f"{name}.csv.gz", *flags).out)
    assert ["numbers (age); categories (plan, zip)" in out for out in said] == [True, False]
    test = shoppers(1).assign(zip=9999)
    assert Model.load("m.perdure").predict(test) == test["label"].tolist()


def test_models_that_saw_other_values_merge_and_undo_exactly():
    here, there, test = shoppers(0), shoppers(1).replace("yearly", "monthly"), shoppers(2)
    first, both = Model(width=128), Model(width=128)
    first.learn(here)
    alone = first.predict_proba(test)
    second = first.blank()
    second.learn(there)
    both.learn(here)
    both.learn(there.to_dict("records"))
    expected = both.predict_proba(test)
    np.testing.assert_allclose(first.merge(second).predict_proba(test), expected, atol=1e-8)
    both.undo(there)
    np.testing.assert_allclose(both.predict_proba(test), alone, atol=1e-8)


def test_a_weight_of_two_is_the_row_twice_even_through_saved_features(perdure):
    rows = shoppers(0).assign(times=np.arange(120) % 3)
    rows.to_csv("weighted.csv", index=False)
    rows.loc[rows.index.repeat(rows.pop("times"))].to_csv("repeated.csv", index=False)
    Model().embed("weighted.csv", "weighted.npz", weight="times")
    lessons = [["repeated.csv"], ["weighted.csv", "--weight", "times"], ["weighted.npz"]]
    for at, lesson in enumerate(lessons):
        perdure("learn", f"{at}.perdure", *lesson, "--width", 128)
    twice, *others = (Model.load(f"{at}.perdure").predict_proba(shoppers(1)) for at in range(3))
    np.testing.assert_allclose(others, [twice, twice], atol=1e-8)


def test_several_labels_come_from_columns_of_0_and_1_and_survive_embedding(perdure):
    cells = ["red,big,1,1", "red,small,1,0", "blue,big,0,1", "blue,small,0,0"]
    write(Path("t.csv"), "\n".join(cells * 10))
    flags = ["--no-header", "--multi-label", "--label", 2, "--label", 3, "--width", 128]
    perdure("learn", "m.perdure", "t.csv", *flags)
    model, again = Model.load("m.perdure"), Model(width=128)
    expected = [["2", "3"], ["2"], ["3"], []] * 10
    assert list(map(sorted, model.predict("t.csv"))) == expected
    model.embed("t.csv", "t.npz")
    again.learn("t.npz")
    assert list(map(sorted, again.predict("t.csv"))) == expected


def test_a_table_is_read_without_pytorch_or_another_format_s_library(tmp_path):
    shoppers(0).to_csv(tmp_path / "t.csv", index=False)
    script = (
        "import sys; from perdure.encoders.featuriser import open_source;"
        "list(open_source('t.csv').rows());"
        "print(*{'torch', 'duckdb', 'openpyxl', 'narwhals', 'pandas', 'PIL'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout.strip()) == (0, b"")


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return ReadOptions(encoder=str(tiny_encoders.text_folder(tmp_path_factory.mktemp("text"))))


def test_rows_have_the_cells_and_identities_that_released_digests_hold(tmp_path, texts):
    pd.DataFrame({"text": [" hi"], "ids": [["a"]], "label": [7.0]}).to_parquet(
        tmp_path / "t.parquet"
    )
    (rows,) = open_source(tmp_path / "t.parquet", texts).rows()
    assert sorted(map(str.strip, rows.cells[0])) == ["7", "[a]", "hi"]
    (rows,) = open_source(["hi "], texts, labels=["x"]).rows()
    assert [*map(str.strip, rows.cells[0])] == ["hi"]
    path = picture(tmp_path / "set" / "x" / "1.png")
    options = ReadOptions(encoder=str(tiny_encoders.timm_folder(tmp_path / "timm")))
    source = open_source(tmp_path / "set", options)
    assert source.identities(*source.rows()) == [hashlib.sha256(path.read_bytes()).digest()]


def test_a_mixed_row_has_one_identity_and_its_texts_can_be_erased(tmp_path, texts):
    def keys(source):
        return row_keys(source, *source.rows()).tolist()

    rows = [{"text": text, "n": n, "label": "x"} for text, n in (("a", 1), ("a", 2), ("b", 1))]
    pd.DataFrame(rows).to_csv(tmp_path / "t.csv")
    from_file = open_source(tmp_path / "t.csv", texts)
    assert len(set(keys(from_file))) == 3
    assert keys(open_source(Inline(rows), texts, label_use="ignored")) == keys(from_file)
    model = Model(width=8)
    model.learn(tmp_path / "t.csv", encoder=texts.encoder)
    assert model.erase(tmp_path / "t.csv").cached == 2
