"""The commands, on tables and arrays."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from perdure.estimator import ContinualClassifier
from perdure.model import Model
from teaching.lessons import WIDTH, arrays, blobs, parsed, same_state, table, write_rows


@pytest.fixture
def pets(perdure, tmp_path):
    """Teaches the model `m`, and gives its lesson."""
    lesson = table(tmp_path / "pets.csv", {"cat": 6, "dog": 5, "eel": 7})
    perdure("learn", "m", lesson, "--width", WIDTH)
    return lesson


def counts(perdure, model="m"):
    return json.loads(perdure("info", model, "--json").out)["classes"]


def test_learn_says_what_it_added_and_what_that_resembles(perdure, tmp_path):
    perdure("learn", "m", arrays(tmp_path / "1.npz", dict.fromkeys("abc", 20)), "--width", WIDTH)
    x, y = blobs({"a": 3, "b": 20, "z": 20}, seed=1)
    np.savez("2.npz", x=x, y=np.where(y == "b", "twin", y))
    lines = perdure("learn", "m", "2.npz").out.splitlines()
    assert lines[2:4] == ["Added 2 classes: twin (20), z (20).", "Added to 1 known class: a (3)."]
    assert lines[7].split()[:2] == ["twin", "b"]
    assert lines[-1] == "m now predicts 5 classes."


def test_a_class_that_cannot_be_recognised_is_announced(perdure, pets, tmp_path):
    rows = [line.split(",") for line in pets.read_text().splitlines()]
    lesson = write_rows(tmp_path / "same.csv", [rows[0], *[rows[1]] * 9, [*rows[1][:-1], "ghost"]])
    assert "does not recognise the examples just taught of" in perdure("learn", "m", lesson).err


def test_the_same_rows_are_noticed_in_any_order_under_any_name(perdure, pets, tmp_path):
    header, *rows = pets.read_text().splitlines()
    (tmp_path / "again.csv").write_text("\n".join([header, *rows[::-1]]))
    perdure("drop", "m", "cat")
    before = (tmp_path / "m").read_bytes()
    (warning,) = perdure("learn", "m", "again.csv").err.splitlines()
    assert "already taught" in warning
    assert (tmp_path / "m").read_bytes() == before
    perdure("learn", "m", "again.csv", "--force")
    assert counts(perdure)["cat"] == 12
    perdure("learn", "--undo", "m", pets)
    assert counts(perdure)["cat"] == 6


@pytest.mark.parametrize(
    ("last", "message"), [("1,2,inf,4,ant", "'f2'"), ("1,2,3", "Row 3002"), ("1,2,x,4,a", "'x'")]
)
def test_a_mistake_in_the_last_row_leaves_no_trace(last, message, perdure, pets, tmp_path):
    lesson = table(tmp_path / "long.csv", {"ant": 3000})
    lesson.write_text(lesson.read_text() + last)
    perdure("learn", "m", lesson, refused=message)
    perdure("learn", "new", lesson, "--width", 8, refused=message)


def test_predict_gives_a_row_for_each_input(perdure, pets):
    rows = parsed(perdure("predict", "m", pets, "--top", 9).out)
    assert list(rows[0])[4:7] == ["input_label", "label", "confidence"]
    assert [row["label"] for row in rows] == [row["label"] for row in parsed(pets.read_text())]
    for row, probabilities in zip(rows, Model.load("m").predict_proba(pets), strict=True):
        expected = sorted(zip(probabilities, ["cat", "dog", "eel"], strict=True), reverse=True)
        for rank, (probability, label) in zip(["", "_2", "_3"], expected, strict=True):
            assert (row[f"label{rank}"], row[f"confidence{rank}"]) == (label, f"{probability:.4f}")


def test_unsure_rows_are_unknown(perdure, pets):
    confidence = Model.load("m").predict_proba(pets).max(1)
    least = np.median(confidence)
    rows = parsed(perdure("predict", "m", pets, "--min-confidence", least).out)
    assert [row["label"] == "unknown" for row in rows] == (confidence < least).tolist()
    perdure("predict", "m", pets, "--min-confidence", 80, refused="from 0 to 1")
    perdure("rename", "m", "cat", "unknown", refused="the answer for none")
    perdure("learn", "m", lesson := table(pets.with_stem("u"), {"unknown": 3}), refused="no class")
    perdure("learn", "m", lesson, "--force")
    perdure("predict", "m", pets, "--min-confidence", 0.5, refused="--unknown")
    assert ",?," in perdure("predict", "m", pets, "--min-confidence", 1, "--unknown", "?").out


def test_columns_are_chosen_by_their_stored_names(perdure, pets):
    frame = pd.read_csv(pets)
    frame[["f3", "f1", "f0", "f2"]].assign(note='a\r"b"').to_csv(
        "moved.csv", index=False, quoting=1
    )
    frame.drop(columns="f1").to_csv("short.csv", index=False)
    assert [row["label"] for row in parsed(perdure("predict", "m", "moved.csv").out)] == [
        *frame.label
    ]
    assert not perdure("predict", "m", "short.csv", refused="'f1'").out


def test_labels_are_kept_as_typed_and_matched_across_formats(perdure, tmp_path):
    labels = ["NA", "None", "007", "7", "caf\u00e9"]
    perdure("learn", "m", table(tmp_path / "a.csv", dict.fromkeys(labels, 2)), "--width", 8)
    perdure("learn", "m", table(tmp_path / "b.csv", {"cafe\u0301": 1}))
    perdure("learn", "m", arrays(tmp_path / "c.npz", {7: 3}, features=4))
    pd.read_csv(table(tmp_path / "d.csv", {7: 4}, seed=1)).to_parquet("d.parquet")
    perdure("learn", "m", "d.parquet")
    assert counts(perdure) == {"007": 2, "7": 9, "NA": 2, "None": 2, "café": 3}


def test_labels_stay_text_in_a_spreadsheet_a_plot_and_the_terminal(perdure, tmp_path):
    labels = ["=1+1", "@a", "-2+3", "-1", "<b>", "[red]x", "$\\nope$", "\x1b[2J", "猫"]
    lesson = table(tmp_path / "a.csv", dict.fromkeys(labels, 5), features=6)
    said = perdure("learn", "m", lesson, "--width", WIDTH).out + perdure("info", "m").out
    scored = perdure("evaluate", "m", lesson, "--plot", "plot.svg")
    assert "\x1b" not in said + scored.out
    assert all(label in said and label in scored.out for label in labels[:7])
    assert scored.err.splitlines()[1:] == [
        "The confusion plot is in plot.svg.",
        "The reliability plot is in plot-reliability.svg.",
    ]
    assert "<b>" not in (tmp_path / "plot.svg").read_text()
    rows = parsed(perdure("predict", "m", lesson).out)[::5]
    for column in ("label", "input_label"):
        assert [row[column] for row in rows] == ["'=1+1", "'@a", "'-2+3", *labels[3:]]


def test_evaluate_matches_by_name_and_reports_untaught_labels_apart(perdure, tmp_path):
    lesson = arrays(tmp_path / "train.npz", dict.fromkeys("abc", 30), spread=5)
    perdure("learn", "m", lesson, "--width", WIDTH)
    test = arrays(tmp_path / "test.npz", {"b": 50, "c": 70, "z": 9}, seed=1, spread=5)
    result = json.loads(perdure("evaluate", "m", test, "--json").out)

    x, y = (part[:120] for part in np.load(test).values())
    classifier = ContinualClassifier.load("m")
    answers, confidence = classifier.predict(x), classifier.predict_proba(x).max(1)
    bins = [(confidence > n / 15) & (confidence <= (n + 1) / 15) for n in range(15)]
    gaps = [
        b.mean() * abs((answers == y)[b].mean() - confidence[b].mean()) for b in bins if b.any()
    ]
    assert (result["examples"], result["untaught"]) == (120, {"z": 9})
    assert result["accuracy"] == pytest.approx(metrics.accuracy_score(y, answers))
    assert result["calibration_error"] == pytest.approx(sum(gaps))
    oracle = metrics.precision_recall_fscore_support(y, answers, labels=["b", "c"])
    for key, expected in zip(["precision", "recall", "f1", "examples"], oracle, strict=True):
        assert [result["classes"][name][key] for name in "bc"] == pytest.approx(expected)
    assert result["balanced_accuracy"] == pytest.approx(oracle[1].mean())
    assert (tmp_path / "m-confusion.png").read_bytes().startswith(b"\x89PNG")
    assert "Untaught label" in perdure("evaluate", "m", test, "--no-plot").out
    perdure("evaluate", "m", arrays(tmp_path / "z.npz", {"z": 3}), refused="None of the labels")


def test_info_tells_what_the_file_retains(perdure, pets, tmp_path):
    perdure("learn", "m", table(tmp_path / "one.csv", {"yak": 1}))
    perdure("drop", "m", "eel")
    facts = json.loads(perdure("info", "m", "--json").out)
    assert (facts["classes"], facts["dropped"]) == ({"cat": 6, "dog": 5, "yak": 1}, {"eel": 7})
    assert [(one["name"], one["examples"]) for one in facts["lessons"]] == [
        ("pets.csv", 18),
        ("one.csv", 1),
    ]
    assert facts["file_bytes"] == (tmp_path / "m").stat().st_size
    assert "that example's features away: 'yak'" in facts["retains"]
    assert str(tmp_path).encode() not in (tmp_path / "m").read_bytes()
    perdure("learn", "net", pets, "--head", "mlp", "--method", "er", "--epochs", 1)
    assert "features and labels of 18 examples" in perdure("info", "net").out


@pytest.mark.parametrize(
    "change", [["learn", "m", "more.csv"], ["drop", "m", "cat"], ["rename", "m", "cat", "-1"]]
)
def test_revert_takes_back_the_last_change(change, perdure, pets, tmp_path):
    table(tmp_path / "more.csv", {"ant": 5})
    perdure("revert", "m", refused="no previous version")
    shutil.copy("m", "before")
    perdure(*change)
    shutil.copy("m", "after")
    for expected, named in (("before", change[0]), ("after", "revert")):
        assert f"Took back 1 change: {named} " in perdure("revert", "m").out
        assert same_state(tmp_path / "m", tmp_path / expected)


def test_revert_rescues_a_damaged_model_but_never_restores_a_damaged_one(perdure, pets, tmp_path):
    perdure("drop", "m", "cat")
    (tmp_path / "m").write_bytes((tmp_path / "m").read_bytes()[:-9])
    perdure("predict", "m", pets, refused="perdure revert")
    perdure("revert", "m")
    assert "cat" in counts(perdure)
    perdure("revert", "m", refused="damaged")
    (tmp_path / "m").unlink()
    assert "left from an earlier model" in perdure("learn", "m", pets, "--head", "ncm").err
    perdure("revert", "m", refused="damaged")


def test_merge_gives_the_model_of_all_the_data(perdure, pets, tmp_path):
    more = table(tmp_path / "more.csv", {"ant": 5, "cat": 2}, seed=1)
    perdure("learn", "apart", more, "--width", WIDTH)
    perdure("merge", "both", "m", "apart", refused="--like")
    perdure("learn", "alike", more, "--like", "m")
    perdure("merge", "apart", "m", "alike", refused="would replace it")
    perdure("merge", "both", "m", "alike")
    perdure("learn", "m", more)
    np.testing.assert_allclose(*(Model.load(name).predict_proba(pets) for name in ("both", "m")))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("learn pets.csv m", "not a perdure model"),
        ("learn m pets.csv --head ncm", "head exact, not ncm"),
        ("learn m pets.csv --like m", "exists already"),
        ("learn . pets.csv", "not a file"),
        ("learn new pets.csv --undo", "does not exist"),
        ("learn new pets.csv --head mlp --method hat", "task's id"),
        ("predict nowhere pets.csv", "does not exist"),
        ("predict m pets.csv --top 0", "at least 1"),
        ("predict m pets.csv --device gpu", "Unknown device"),
        ("evaluate m pets.csv --plot m", "must end in .png"),
        ("rename m cot dog", "Did you mean 'cat'"),
        ("rename m cat dog", "--pool"),
        ("drop m cow", "no class 'cow'"),
        ("merge m m", "at least two"),
        ("merge new m m", "count double"),
        ("export m m", "must end in .onnx"),
        ("embed pets.csv m", "must end in .npz"),
    ],
)
def test_a_mistake_gives_one_message_and_changes_nothing(command, message, perdure, pets):
    outcome = perdure(*command.split(), refused=message)
    assert (outcome.out, outcome.err.count("\n")) == ("", 1)


def test_embedded_features_teach_the_same_model(perdure, pets, tmp_path):
    perdure("embed", pets, "pets.npz")
    perdure("learn", "other", "pets.npz", "--width", WIDTH)
    assert same_state(tmp_path / "m", tmp_path / "other")
    perdure("embed", "pets.npz", "pets.npz", refused="the data itself")


def test_a_table_and_a_mistake_need_no_pytorch_and_no_extra(tmp_path):
    script = """
import sys
extras = "matplotlib onnxscript pandas pyarrow sentence_transformers timm transformers"
sys.modules.update(dict.fromkeys(extras.split()))
from perdure.cli import main
for line in sys.stdin:
    status, *sys.argv[1:] = line.split()
    try:
        main()
    except SystemExit as ended:
        assert (ended.code or 0) == int(status), line
    assert not {"torch", "sklearn"} & sys.modules.keys(), line
"""
    commands = """\
0 learn --help
0 learn m a.csv
0 predict m a.csv
0 evaluate m a.csv --no-plot
0 info m
0 suggest m a.csv --new
0 audit b.npz
0 calibrate m a.csv
1 predict nowhere a.csv
1 predict m nowhere.csv
1 learn new nowhere.csv
1 learn new a.csv --label nothing
1 learn new a.csv --device gpu
1 learn new a.csv --width 0
1 learn new a.csv --head nothing
2 predict m a.csv --nothing
"""
    table(tmp_path / "a.csv", {"cat": 5, "dog": 5})
    arrays(tmp_path / "b.npz", {"ant": 5, "bee": 5}, features=4)
    done = subprocess.run(
        [sys.executable, "-c", script], input=commands, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(",dog,dog,") == 5
