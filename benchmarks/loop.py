"""How well suggest, novelty, audit, calibrate and a lesson's report do on real data.

    python benchmarks/loop.py --banking DIR --photographs DIR --tables DIR [--only PART ...]

`--banking` holds Banking77's train.csv and test.csv. `--photographs` holds train/, with a folder
for each class. `--tables` holds NAME-train.csv and NAME-test.csv, whose class is in `label`.
With `--validation`, 3,000 of Banking77's training rows stand in for its test rows:
rules are chosen there.
"""

import argparse
import csv
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from perdure.errors import PerdureWarning
from perdure.model import Model

SEEDS = range(3)


@dataclass
class Encoded:
    """Data that has gone through the default encoder once, and any part of it as a file."""

    x: np.ndarray
    y: np.ndarray
    description: np.ndarray
    scratch: Path

    @classmethod
    def of(cls, data: Path, scratch: Path) -> "Encoded":
        Model().embed(data, scratch / "all.npz")
        with np.load(scratch / "all.npz") as saved:
            return cls(saved["x"], saved["y"], saved["description"], scratch)

    def __getitem__(self, rows: np.ndarray) -> "Encoded":
        return Encoded(self.x[rows], self.y[rows], self.description, self.scratch)

    def file(self, labels: np.ndarray | None = None) -> Path:
        y = self.y if labels is None else labels
        np.savez(self.scratch / "part.npz", x=self.x, y=y, description=self.description)
        return self.scratch / "part.npz"

    def taught(self) -> Model:
        model = Model()
        model.learn(self.file())
        return model


def show(title: str, figures: list[float], digits: int = 1) -> None:
    each = ", ".join(f"{figure:.{digits}f}" for figure in figures)
    print(f"{title}: {np.mean(figures):.{digits}f} ({each})", flush=True)


def suggest(train: Encoded, test: Encoded) -> None:
    for title in ("suggested", "random"):
        accuracies = []
        for seed in SEEDS:
            draw, used = np.random.default_rng(seed), np.zeros(len(train.y), bool)
            used[[draw.choice(np.flatnonzero(train.y == c)) for c in np.unique(train.y)]] = True
            model = train[used].taught()
            for _ in range(16):
                rest = np.flatnonzero(~used)
                if title == "random":
                    picks = draw.choice(rest, 50, replace=False)
                else:
                    picks = rest[[one.row for one in model.suggest(train[rest].file(), 50)]]
                model.learn(train[picks].file())
                used[picks] = True
            accuracies.append(100 * model.evaluate(test.file()).accuracy)
        show(f"Accuracy after 800 {title} labels", accuracies)


def untaught(train: Encoded, test: Encoded) -> None:
    """Each of the seven ways to hold out every seventh intent."""
    classes, figures = np.unique(train.y), []
    for first in range(7):
        missing = classes[first::7]
        model, is_new = train[~np.isin(train.y, missing)].taught(), np.isin(test.y, missing)
        auroc = roc_auc_score(is_new, model.novelty(test.file()))
        shown = test.y[[one.row for one in model.suggest(test.file(), 50, new=True)]]
        # The thresholds come from one half of the rows, and the other half is the fresh traffic.
        half = np.random.default_rng(first).random(len(test.y)) < 0.5
        model.calibrate(test[half].file(), precision=0.95)
        answers = np.array(model.predict(test[~half].file()))
        answered = np.not_equal(answers, None)
        right = (answers == test.y[~half])[answered]
        figures.append((auroc, np.isin(missing, shown).sum(), right.mean(), answered.mean()))
    aurocs, found, precisions, coverages = np.transpose(figures)
    show("Novelty's AUROC", list(aurocs), 3)
    show("Missing intents among 50 rows of suggest --new, of 11", list(found))
    show("Precision of thresholds stored for 95%", list(100 * precisions))
    show("Their coverage", list(100 * coverages))


def few_classes(train: Encoded, test: Encoded) -> None:
    for count in (2, 3):
        aurocs = []
        for seed in range(10):
            taught = np.random.default_rng(seed).choice(np.unique(train.y), count, replace=False)
            novelty = train[np.isin(train.y, taught)].taught().novelty(test.file())
            aurocs.append(roc_auc_score(~np.isin(test.y, taught), novelty))
        show(f"Novelty's AUROC with {count} intents taught", aurocs, 3)


def duplicates(train: Encoded, test: Encoded) -> None:
    """Ten fresh rows of every intent are taught under a new name, a seventh of them truly new."""
    classes = np.unique(train.y)
    rows = np.concatenate([np.flatnonzero(test.y == name)[:10] for name in classes])
    for most in (20, 200):
        named, mistaken = [], []
        for first in (0, 3):
            known = np.delete(classes, np.s_[first::7])
            old = np.concatenate([np.flatnonzero(train.y == name)[:most] for name in known])
            report = train[old].taught().learn(test[rows].file(np.char.add("new ", test.y[rows])))
            named.append(100 * np.mean([report.duplicates.get(f"new {c}") == c for c in known]))
            mistaken.append(
                100 * np.mean([f"new {c}" in report.duplicates for c in classes[first::7]])
            )
        show(f"Renamed intents named as duplicates, up to {most} examples each, %", named)
        show("  and new intents mistaken for duplicates, %", mistaken)


def wrong_labels(title: str, data: Encoded, rows: int, changed: int) -> None:
    found = []
    for seed in SEEDS:
        draw = np.random.default_rng(seed)
        part = data[draw.choice(len(data.y), rows, replace=False)]
        classes, y = np.unique(part.y, return_inverse=True)
        y[:changed] = (y[:changed] + draw.integers(1, len(classes), changed)) % len(classes)
        worst = Model().audit(part.file(classes[y]), n=rows // 10)
        found.append(sum(one.row < changed for one in worst))
    show(f"{title}: of {changed} changed labels in {rows:,}, in audit's top tenth", found)


def scaled_rows(tables: Path) -> None:
    for train in sorted(tables.glob("*-train.csv")):
        model, test = Model(), train.with_name(train.name.replace("-train", "-test"))
        model.learn(train, label="label")
        numbers = {column.name for column in model.description.inputs if column.role == "number"}
        with test.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        model.calibrate(test, precision=0.8)
        # Truth values are numbers too, and a row may have no number at all.
        scaled = [
            {name: str(1_000 * float(row[name])) for name in numbers if row[name][-1:].isdigit()}
            for row in rows
        ]
        rows = [row | cells for row, cells in zip(rows, scaled, strict=True) if cells]
        answers = list(model.answers(rows, novelty=True))
        print(
            f"{test.name}, numbers times 1,000: {sum(a.label is None for a in answers)} of "
            f"{len(rows)} unknown; least novelty {min(a.novelty or 0 for a in answers):.3f}",
            flush=True,
        )


def main() -> None:
    parts = {part.__name__: part for part in (suggest, untaught, few_classes, duplicates)}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--banking", "--photographs", "--tables"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", choices=[*parts, "audit"], default=[*parts, "audit"])
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", PerdureWarning)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if arguments.banking:
            train = Encoded.of(arguments.banking / "train.csv", scratch)
            if arguments.validation:
                order = np.random.default_rng(0).permutation(len(train.y))
                test, train = train[order[:3_000]], train[order[3_000:]]
            else:
                test = Encoded.of(arguments.banking / "test.csv", scratch)
            for name in arguments.only:
                if name == "audit":
                    wrong_labels("Banking77", train, 3_000, 150)
                else:
                    parts[name](train, test)
        if arguments.photographs:
            photographs = Encoded.of(arguments.photographs / "train", scratch)
            wrong_labels("Photographs", photographs, 150, 12)
        if arguments.tables:
            scaled_rows(arguments.tables)


if __name__ == "__main__":
    main()
