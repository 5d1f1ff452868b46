"""The learners of `ContinualClassifier` side by side, with new classes in every lesson.

    python benchmarks/teaching_learners.py [--only NAME] [FEATURES.npz:CLASSES_PER_LESSON ...]

Each file holds x_train, y_train, x_test and y_test. scikit-learn's wine and breast-cancer tables
are always included: unscaled, one class per lesson, averaged over five held-out 30% parts.
`--only` keeps the learners with that head or method, and can be repeated.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.model_selection import train_test_split

from perdure.errors import PerdureWarning
from perdure.estimator import ContinualClassifier

REPLAY = "er:memory=2000,policy=reservoir"
LEARNERS: list[dict[str, Any]] = [
    {"head": "exact"},
    {"head": "exact", "width": 1024},
    {"head": "ncm"},
    {"head": "lda"},
    {"head": "fecam"},
    {"head": "mhc:0.1+lwn", "method": REPLAY},
    {"head": "mlp", "method": REPLAY},
    {"head": "mhc:0.1+lwn"},
    {"head": "mlp"},
]
BINS = 15

Split = list[np.ndarray]
"""x_train, x_test, y_train, y_test."""


def measure(settings: dict[str, Any], split: Split, per_lesson: int) -> list[float]:
    """Accuracy in percent, calibration error, the file's megabytes, and seconds to teach."""
    x_train, x_test, y_train, y_test = split
    classes, classifier = np.unique(y_train), ContinualClassifier(**settings)
    start = time.process_time()
    for first in range(0, len(classes), per_lesson):
        rows = np.isin(y_train, classes[first : first + per_lesson])
        classifier.partial_fit(x_train[rows], y_train[rows])
    classifier.predict(x_test[:1])  # The closed-form learners solve at their first prediction.
    seconds = time.process_time() - start
    probabilities = classifier.predict_proba(x_test)
    right = classifier.classes_[probabilities.argmax(1)] == y_test
    confidence = probabilities.max(1)
    gaps = np.bincount(np.ceil(confidence * BINS).astype(int), confidence - right)
    with tempfile.TemporaryDirectory() as scratch:
        classifier.save(path := Path(scratch, "model"))
        size = path.stat().st_size / 1e6
    return [100 * right.mean(), np.abs(gaps).sum() / len(right), size, seconds]


def compare(title: str, splits: list[Split], per_lesson: int, only: list[str]) -> None:
    print(f"\n{title}, {per_lesson} per lesson: accuracy (lowest), calibration error, MB, seconds")
    for settings in LEARNERS:
        if only and not set(only).intersection(settings.values()):
            continue
        results = np.array([measure(settings, split, per_lesson) for split in splits])
        accuracy, error, size, seconds = results.mean(0)
        name = " ".join(map(str, settings.values()))
        figures = f"{accuracy:5.1f} ({results[:, 0].min():5.1f}) {error:6.3f} {size:6.2f}"
        print(f"  {name:16} {figures} {seconds:6.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*")
    parser.add_argument("--only", action="append", default=[])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", PerdureWarning)  # That naive training forgets is the point.
    for argument in arguments.features:
        path, _, per_lesson = argument.rpartition(":")
        with np.load(path) as arrays:
            split = [arrays[name] for name in ("x_train", "x_test", "y_train", "y_test")]
        compare(Path(path).stem, [split], int(per_lesson), arguments.only)
    for title, load in (("wine", load_wine), ("breast cancer", load_breast_cancer)):
        x, y = load(return_X_y=True)
        splits = [
            train_test_split(x, y, test_size=0.3, stratify=y, random_state=n) for n in range(5)
        ]
        compare(title, splits, 1, arguments.only)


if __name__ == "__main__":
    main()
