"""What an operator sees when one source sends bad labels, and how those are taken back."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from perdure.model import Model
from service.serving import blobs, eventually, post, running

ALERTS = Path(__file__).parents[2] / "docs" / "how-to" / "alerts.yml"
BAD_SOURCE = 'agent "7"'


def table(count, seed, first=0):
    x, labels = blobs(count, seed, "abcdef")
    x += np.random.default_rng(seed + 50).normal(0, 0.9, x.shape).round(3)
    rows = [dict(zip("uvwxyz", row, strict=True)) for row in x.tolist()]
    return [row | {"id": f"t{first + n}"} for n, row in enumerate(rows)], labels


def written(path, rows, labels=None):
    rows = [x | {"label": y} for x, y in zip(rows, labels, strict=True)] if labels else rows
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def samples(text):
    return [one for family in text_string_to_metric_families(text) for one in family.samples]


def value(text, name, **labels):
    named = (one for one in samples(text) if one.name == f"perdure_{name}")
    return sum(one.value for one in named if labels.items() <= one.labels.items())


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    """170 good labels, 100 bad ones and 50 good ones, then the recipe. Scrapes in between."""
    folder = tmp_path_factory.mktemp("day")
    path, (rows, labels) = folder / "m.perdure", table(320, 0)
    labels[170:270] = ["abcdef"[(ord(one) + 1) % 6] for one in labels[170:270]]
    held_out, model, seen = (
        written(folder / "check.jsonl", *table(400, 1, 999)),
        Model(width=32),
        {},
    )
    model.learn(rows[:120], labels[:120], id="id")
    model.calibrate(held_out, precision=0.9)
    model.save(path)

    def look(name):
        version = Model.load(path).state.version
        eventually(
            lambda: version in [x["version"] for x in client.get("/timeline").json()["checks"]]
        )
        seen[name] = client.get("/metrics").text
        seen[f"{name} model"] = Model.load(path)

    with running(path, check=held_out) as client:
        for start in range(120, 320, 10):
            span, source = slice(start, start + 10), BAD_SOURCE if 170 <= start < 270 else "Ann"
            post(client, "/learn", inputs=rows[span], labels=labels[span], source=source)
            if start in (160, 260):
                look("before" if start == 160 else "spoilt")
        with (folder / "bad.csv").open("w", newline="") as file:
            found = Model.load(path).labels(written(folder / "all.jsonl", rows), source=BAD_SOURCE)
            found.write_csv(file)
        with Model.editing(path) as model:
            model.undo(folder / "bad.csv")
        look("mended")
        seen["answers"] = post(client, "/predict", inputs=table(50, 2)[0])["answers"]
        seen["last"], seen["timeline"] = client.get("/metrics").text, client.get("/timeline").json()
    good = Model(width=32)
    good.learn(rows[:120], labels[:120], id="id")
    good.learn(rows[120:170] + rows[270:], labels[120:170] + labels[270:])
    return seen | {"good": good, "held_out": held_out}


def test_the_bad_source_shows_and_the_good_one_does_not(day):
    assert value(day["spoilt"], "implausible_labels_ratio", source=BAD_SOURCE) > 0.6
    assert value(day["spoilt"], "implausible_labels_ratio", source="Ann") < 0.2
    assert value(day["spoilt"], "lessons_total", source=BAD_SOURCE) == 10
    assert value(day["spoilt"], "labels_total", source=BAD_SOURCE) == 100
    assert value(day["spoilt"], "labels_total", source="Ann", verdict="agreed") > 35


def test_the_figures_are_those_of_evaluate_and_the_calibration_renews_itself(day):
    for name in ("before", "spoilt", "mended"):
        model = day[f"{name} model"]
        found = model.evaluate(day["held_out"])
        assert value(day[name], "check_accuracy") == pytest.approx(found.accuracy)
        assert value(day[name], "check_coverage") == pytest.approx(found.stored_cut.coverage)
        assert value(day[name], "check_precision") == pytest.approx(found.stored_cut.precision)
        assert found.stored_cut.precision >= 0.9
        assert not model.info()["calibration"]["stale"]
        assert value(day[name], "version") == model.state.version
    assert day["mended model"].state.version == 2 + 20 + 1  # A renewal is no version.


def test_the_recipe_gives_the_model_of_the_good_labels(day):
    mended, good, (probes, _) = day["mended model"], day["good"], table(100, 3)
    good.calibrate(day["held_out"], precision=0.9)
    assert mended.info()["classes"] == good.info()["classes"]
    assert np.allclose(mended.predict_proba(probes), good.predict_proba(probes), atol=1e-6)


def test_answers_are_counted(day):
    answers, minutes = day["answers"], day["timeline"]["minutes"]
    unknown = sum(one["label"] is None for one in answers)
    assert value(day["last"], "answers_total") == sum(x["answers"] for x in minutes) == 50
    assert value(day["last"], "answers_total", outcome="unknown") == unknown > 0
    assert sum(x["unknown"] for x in minutes) == unknown
    assert value(day["last"], "novelty_sum") == pytest.approx(sum(x["novelty"] for x in answers))
    assert value(day["last"], "request_duration_seconds_count", route="/learn", status="200") == 20


@pytest.mark.skipif(not (shutil.which("promtool") or os.environ.get("CI")), reason="needs promtool")
def test_prometheus_takes_the_metrics_and_the_alerts_fire(day, tmp_path):
    def promtool(*arguments, given=None):
        done = subprocess.run(["promtool", *arguments], input=given, text=True, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def series(text):
        return {
            f"{x.name}{{{','.join(f'{k}={json.dumps(v)}' for k, v in x.labels.items())}}}": x.value
            for x in samples(text)
        }

    def firing(minute, alert, *expected):
        found = [{"exp_labels": x, "exp_annotations": {"summary": y}} for x, y in expected]
        return {"eval_time": f"{minute}m", "alertname": alert, "exp_alerts": found}

    promtool("check", "metrics", given=day["last"])
    before, spoilt = series(day["before"]), series(day["spoilt"])
    scrapes = [
        {"series": name, "values": " ".join(map(str, [before.get(name, "_")] * 10 + [now] * 10))}
        for name, now in spoilt.items()
    ]
    bad = {"model": "m", "source": BAD_SOURCE}
    cases = [
        firing(9, "ImplausibleLabels"),
        firing(9, "CoverageFell"),
        firing(
            12, "ImplausibleLabels", (bad, f"{BAD_SOURCE} teaches m labels that it had ruled out")
        ),
        firing(
            16,
            "CoverageFell",
            ({"model": "m"}, "m answers a tenth fewer held-out rows than it did"),
        ),
    ]
    test = {"interval": "1m", "input_series": scrapes, "alert_rule_test": cases}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    promtool("test", "rules", str(tmp_path / "test.yml"))
