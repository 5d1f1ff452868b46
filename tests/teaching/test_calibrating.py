"""Novelty, calibration, stored thresholds, and what evaluate says of them."""

import json
import tracemalloc
import warnings
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import optimize, special, stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from perdure.analysis.batches import Encoded
from perdure.analysis.calibrate import renewed, thresholds
from perdure.analysis.evaluate import Claims, measure
from perdure.errors import PerdureError, PerdureWarning
from perdure.model import Model
from teaching.lessons import WIDTH, arrays, blobs, parsed, table, write_rows

NOISY = {"features": 16, "spread": 1.6}


def noisy_model(**settings):
    model = Model(**settings or {"width": WIDTH})
    model.learn(*blobs(dict.fromkeys("abcdef", 60), **NOISY))
    return model


def traffic(seed, rows=300):
    """A seventh of it is of a class that was not taught."""
    return blobs(dict.fromkeys("abcdefz", rows), seed, **NOISY)


@pytest.mark.parametrize("settings", [{}, {"head": "ncm"}, {"head": "mlp", "epochs": 1}], ids=str)
def test_the_temperature_is_the_likeliest_for_any_learner(settings):
    model, (x, y) = noisy_model(**settings), traffic(1)
    logits = np.log(model.predict_proba(x[y != "z"]))
    truth = y[y != "z", None] == np.array(model.classes)
    best = optimize.minimize_scalar(
        lambda t: -special.log_softmax(logits / t, 1)[truth].sum(), bounds=(0.02, 50)
    )
    model.calibrate(*traffic(2, 40))  # An earlier fit leaves no trace.
    report = model.calibrate(x, y)
    assert report.stored.temperature == pytest.approx(best.x, rel=0.01)
    expected = special.softmax(logits / report.stored.temperature, 1)
    np.testing.assert_allclose(model.predict_proba(x[y != "z"]), expected, atol=1e-5)
    assert report.error_after == pytest.approx(model.evaluate(x, y).calibration_error)
    assert (report.untaught, report.cut) == (300, None)


@pytest.mark.parametrize("seed", range(4))
def test_no_threshold_keeps_more_rows_within_wilsons_bound(seed):
    random = np.random.default_rng(seed)
    confidence = random.random(300).round(2)
    right = random.random(300) < confidence**0.3
    claims = Claims(confidence, right, np.ones(300, bool))
    least, _ = thresholds(claims, np.zeros(300), 0.8, stats.norm.ppf(0.9))

    def holds(kept):
        test = stats.binomtest(right[kept].sum(), kept.sum(), alternative="greater")
        return test.proportion_ci(0.9, "wilson").low >= 0.8

    allowed = [kept.sum() for kept in confidence >= np.unique(confidence)[:, None] if holds(kept)]
    assert (confidence >= least).sum() == max(allowed)


def test_stored_thresholds_reach_their_precision_on_fresh_traffic(perdure):
    noisy_model().save("m")
    for name, seed in (("held", 1), ("fresh", 2)):
        np.savez(name, **dict(zip("xy", traffic(seed), strict=True)))
    assert (
        "300 of them of untaught" in perdure("calibrate", "m", "held.npz", "--precision", 0.9).out
    )
    y, answers = traffic(2)[1], parsed(perdure("predict", "m", "fresh.npz").out)
    labels = np.array([row["label"] for row in answers])
    answered = labels != "unknown"
    assert 0.89 <= (labels == y)[answered].mean() < 0.94
    assert answered.mean() > 0.3

    result = json.loads(perdure("evaluate", "m", "fresh.npz", "--json", "--no-plot").out)
    assert result["stored_cut"]["precision"] == pytest.approx((labels == y)[answered].mean())
    assert result["stored_cut"]["coverage"] == pytest.approx(answered.mean())
    shown = perdure("evaluate", "m", "fresh.npz", "--no-plot").out.splitlines()
    for name, figures in result["classes"].items():
        expected = [(y[labels == name] == name).mean(), answered[y == name].mean()]
        assert [figures["stored_precision"], figures["stored_coverage"]] == pytest.approx(expected)
        line = next(line.split() for line in shown if line.split()[:1] == [name])
        assert line[-2:] == [f"{100 * share:.1f}" for share in expected]
    probabilities = Model.load("m").predict_proba("fresh.npz")
    best = np.array(list("abcdef"))[probabilities.argmax(1)]
    for cut in result["cuts"][:18]:
        kept = probabilities.max(1) >= cut["min_confidence"]
        assert [cut["precision"], cut["coverage"]] == pytest.approx(
            [(best == y)[kept].mean(), kept.mean()]
        )
    assert "unknown" not in perdure("predict", "m", "fresh.npz", "--min-confidence", 0).out
    assert "precision of 90%" in perdure("info", "m").out
    perdure("calibrate", "m", "held.npz")
    assert "unknown" not in perdure("predict", "m", "fresh.npz").out


def test_rows_times_a_thousand_are_novel_and_then_unknown(perdure, tmp_path):
    perdure("learn", "m", table(tmp_path / "a.csv", {"cat": 40, "dog": 40}))
    held = table(tmp_path / "held.csv", {"cat": 120, "dog": 120}, seed=1)
    header, *rows = (line.split(",")[:-1] for line in held.read_text().splitlines())
    write_rows(tmp_path / "far.csv", [header, *([1_000 * float(c) for c in row] for row in rows)])
    near, far = (
        parsed(perdure("predict", "m", f, "--novelty", "--top", 2).out) for f in (held, "far.csv")
    )
    assert list(far[0])[4:] == ["label", "confidence", "novelty", "label_2", "confidence_2"]
    assert (
        max(float(row["novelty"]) for row in near)
        < 0.99
        < min(float(row["novelty"]) for row in far)
    )
    assert [row["novelty"] for row in near] == [f"{n:.4f}" for n in Model.load("m").novelty(held)]
    assert not perdure("calibrate", "m", held, "--precision", 0.95).err
    assert set(Model.load("m").predict("far.csv")) == {None}
    assert Model.load("m").predict(held).count(None) <= 3


def test_too_few_rows_and_taught_rows_are_pointed_out():
    model = noisy_model()
    with pytest.raises(PerdureError, match="too few rows to calibrate on: 6"):
        model.calibrate(*traffic(1, 1))
    with pytest.raises(PerdureError, match="too few rows to show it, which takes 1,641"):
        model.calibrate(*traffic(1, 50), precision=0.999)
    with pytest.raises(PerdureError, match="too many errors"):
        model.calibrate(traffic(1)[0], traffic(1)[1][::-1], precision=0.9)
    with pytest.raises(PerdureError, match=r"such as 0\.95"):
        model.calibrate(*traffic(1), precision=95)
    assert model.info()["calibration"] is None
    with pytest.warns(PerdureWarning, match="21 rows are too few"):
        report = model.calibrate(*traffic(1, 3), precision=0.8)
    assert report.stored.max_novelty >= 0.5
    with pytest.warns(PerdureWarning, match="were taught"):
        again = model.calibrate(*blobs(dict.fromkeys("abcdef", 60), **NOISY), precision=0.99)
    assert (again.taught, again.all_taught, again.stored) == (360, True, report.stored)
    assert model.state.calibration == report.stored


@pytest.mark.parametrize(
    ("lesson", "why"), [({"z": 20}, "classes have changed"), ({"a": 99}, "from 360 to 464")]
)
def test_a_stale_calibration_is_set_aside_until_the_lesson_is_undone(lesson, why, tmp_path):
    model, plain, rows = noisy_model(), noisy_model(), blobs(lesson, 5, **NOISY)
    fit, x = model.calibrate(*traffic(1), precision=0.9).stored, traffic(2, 20)[0]
    with warnings.catch_warnings(action="error"):
        for one in (model, plain):
            one.rename("f", "g").learn(*blobs({"b": 5}, 4, **NOISY))
        assert model.answers(x).min_confidence == fit.min_confidence
    plain.learn(*rows)
    with pytest.warns(PerdureWarning, match=why):
        model.learn(*rows)
    model.save(tmp_path / "m")
    model, own = Model.load(tmp_path / "m"), plain.predict_proba(x)
    np.testing.assert_allclose(model.predict_proba(x), own, atol=1e-6)
    with pytest.warns(PerdureWarning, match="no precision is promised"):
        assert [one is not None for one in model.predict(x)] == list(own.max(1) >= 0.9)
    assert model.info()["calibration"]["precision"] is None
    model.undo(*rows)
    assert model.info()["calibration"]["precision"] == 0.9
    assert model.state.calibration.temperature == fit.temperature


def test_many_corrections_make_it_stale_and_held_out_rows_renew_it():
    x, y = blobs(dict.fromkeys("abcdef", 60), **NOISY)
    model, (held, truth) = Model(width=WIDTH), traffic(1, 100)
    model.learn(x, np.where(np.arange(360) % 6, y, y[::-1]))
    data = Encoded(model.read(held, truth))
    assert renewed(model.state, data) is None
    model.calibrate(held, truth, precision=0.8)
    with pytest.warns(PerdureWarning, match="60 of its examples have been relabelled"):
        model.learn(x, y)
    model.rename("a", "A")
    fit, truth = renewed(model.state, data), np.where(truth == "a", "A", truth)
    assert fit == model.calibrate(held, truth, precision=0.8).stored
    answers, found = np.array(model.predict(held)), measure(model.state, data)
    assert found.accuracy == np.mean(np.array(model.predict(held, min_confidence=0)) == truth)
    assert found.coverage == np.mean(answered := np.not_equal(answers, None))
    assert found.precision == np.mean((answers == truth)[answered])


def test_taught_rows_are_left_out_of_every_figure_and_counted():
    model, fresh = noisy_model(), traffic(1, 40)
    taught = blobs(dict.fromkeys("abcdef", 60), **NOISY)
    mixed = [np.concatenate([old[::3], new]) for old, new in zip(taught, fresh, strict=True)]
    assert model.evaluate(*mixed) == replace(model.evaluate(*fresh), taught=120)
    assert "Taught rows left out: 120" in str(model.evaluate(*mixed))
    assert model.calibrate(*mixed) == replace(noisy_model().calibrate(*fresh), taught=120)
    with pytest.warns(PerdureWarning, match="All rows of the array were taught"):
        assert "on 360 taught examples" in str(model.evaluate(*taught))
    lesson = blobs({"a": 5}, 7, **NOISY)
    checks = [
        noisy_model().learn(*lesson, check=x, check_labels=y, max_drop=9).check
        for x, y in (mixed, fresh)
    ]
    assert (checks[0].taught, checks[0].examples) == (120, 240)
    assert (checks[0].before, checks[0].after) == (checks[1].before, checks[1].after)


def test_only_a_class_that_cannot_be_told_apart_is_a_likely_duplicate():
    model, (x, _) = Model(width=256), blobs({"up": 40}, 1)
    model.learn(*blobs(dict.fromkeys(["up", "b", "c"], 40)))
    down = x[:20] + 0.3 * blobs({"down": 1}, spread=0)[0]
    report = model.learn(np.vstack([down, x[20:]]), ["down"] * 20 + ["twin"] * 20)
    assert [(old, p > 0.7) for _, old, p in report.confusions] == [("up", True)] * 2
    assert report.duplicates == {"twin": "up"}


def test_a_lesson_cannot_hide_its_harm_by_mislabelling_the_checked_rows():
    model, (x, y) = Model(width=WIDTH), blobs({"a": 90, "b": 90}, 1)
    model.learn(*blobs({"a": 5, "b": 5}))
    with pytest.raises(PerdureError, match="would cost"):
        model.learn(x[:90], ["c"] * 90, check=x, check_labels=y)


def test_rows_that_only_look_like_taught_ones_are_counted():
    random = np.random.default_rng(0)
    x, y = random.integers(6, size=(400, 3)), random.integers(2, size=400)
    model = Model(width=WIDTH)
    model.learn(x[:200], y[:200])
    assert model.evaluate(x[200:], y[200:]).examples == 200
    with pytest.warns(PerdureWarning, match="were taught"):
        assert model.evaluate(x[:200], y[:200]).all_taught


def test_results_become_data_frames_and_draw_themselves():
    model, (x, y) = noisy_model().rename("a", "<a>"), traffic(1, 40)
    model.calibrate(x, y, precision=0.8)
    answers, evaluation = model.answers(x, top=2), model.evaluate(x, y)
    frame = answers.to_frame()
    assert list(frame) == ["row", "label", "confidence", "label_2", "confidence_2"]
    assert list(frame.label.isna()) == [label is None for label in model.predict(x)]
    np.testing.assert_allclose(frame.confidence, model.predict_proba(x).max(1))
    assert list(evaluation.to_frame().recall) == [c.recall for c in evaluation.classes.values()]
    assert evaluation._repr_html_().count("data:image/png") == 2
    for result in (answers, model.suggest(x), model.audit(x, y), model.explain(x[:3])):
        assert "&lt;a&gt;" in (drawn := result._repr_html_())
        assert "<a>" not in drawn


@pytest.mark.filterwarnings("ignore:Took rows")
def test_several_labels_are_predicted_evaluated_and_calibrated(perdure, tmp_path):
    def sheet(name, seed):
        random = np.random.default_rng(seed)
        x = random.normal(size=(400, 3))
        has = x + random.normal(0, 0.5, x.shape) > [0, 0.5, 1]
        labels = ["|".join(np.array(list("abc"))[row]) or "[]" for row in has]
        write_rows(tmp_path / name, [[*"xyz", "label"], *zip(*x.T, labels, strict=True)])
        return has

    sheet("train.csv", 0)
    truth = sheet("test.csv", 1)
    perdure("learn", "m", "train.csv", "--multi-label", "--width", WIDTH)
    model, rows = Model.load("m"), parsed(perdure("predict", "m", "test.csv").out)
    answers, probabilities = model.predict("test.csv"), model.predict_proba("test.csv")
    given = MultiLabelBinarizer(classes=list("abc")).fit_transform(answers)
    assert (given == (probabilities >= 0.5)).all()
    for row, labels, shares in zip(rows, answers, np.sort(probabilities)[:, ::-1], strict=True):
        assert row["label"] == "|".join(labels)
        assert row["confidence"] == "|".join(f"{p:.4f}" for p in shares[: len(labels)])
    result = model.evaluate("test.csv")
    assert result.micro_f1 == pytest.approx(metrics.f1_score(truth, given, average="micro"))
    assert result.macro_f1 == pytest.approx(metrics.f1_score(truth, given, average="macro"))
    assert result.accuracy == pytest.approx(metrics.accuracy_score(truth, given))
    outcome = perdure("evaluate", "m", "test.csv")
    assert f"Micro F1 {result.micro_f1:.3f}" in outcome.out
    assert outcome.err.splitlines() == ["The reliability plot is in m-reliability.png."]

    cut = model.calibrate("test.csv", precision=0.9).cut
    surer = MultiLabelBinarizer(classes=list("abc")).fit_transform(model.predict("test.csv"))
    assert (
        0.9 < cut.precision == pytest.approx(metrics.precision_score(truth, surer, average="micro"))
    )
    assert cut.coverage == pytest.approx(metrics.recall_score(truth, surer, average="micro"))


@pytest.mark.filterwarnings("ignore:All rows")
def test_a_plot_replaces_a_plot_but_not_a_photograph(perdure, tmp_path):
    data = arrays(tmp_path / "a.npz", {"a": 5, "b": 5})
    perdure("learn", "m", data, "--width", WIDTH)
    for name in ("photo.png", "m-reliability.png"):
        Image.new("RGB", (4, 4)).save(name)
    perdure("evaluate", "m", data, "--plot", "photo.png", refused="not a plot")
    assert "m-reliability.png exists and is not a plot" in perdure("evaluate", "m", data).err
    assert Image.open("m-reliability.png").size == (4, 4)
    evaluation = Model.load("m").evaluate(data)
    for name in ("m-confusion.png", "plot.pdf", "plot.pdf", "plot.svg", "plot.svg"):
        evaluation.plot(name)


@pytest.mark.filterwarnings("ignore:All rows")
def test_thousands_of_classes_are_scored_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr("perdure.analysis.answers.SCORES_AT_ONCE", 100_000)
    x = np.random.default_rng(0).normal(size=(2_000, 64))
    model = Model(width=WIDTH)
    model.learn(x, range(2_000))
    model.predict(x[:1])
    tracemalloc.start()
    answers, evaluation = model.predict(x), model.evaluate(x, range(2_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.mean(np.array(answers, int) == range(2_000)) == evaluation.accuracy > 0.9
    assert peak < 2_000 * 2_000 * 8 / 2
