"""Accuracy and time on the published few-shot intent splits, beside logistic regression and SetFit.

    OMP_NUM_THREADS=1 python benchmarks/intents.py FOLDER [--setfit NAME:SHOTS ...] [--out DIR]

FOLDER has a folder for each data set, with 5-shot.csv, 10-shot.csv, train.csv, valid.csv and
test.csv (`text`, `label`). All contenders use perdure's default encoder. One example per class is
the mean over the five parts of the 5-shot split. The pool is `train` without its labels. Logistic
regression takes the C that is best on `valid`. SetFit needs `pip install setfit`, takes minutes for
each split, and so runs only where it is asked for, as in `--setfit hwu64:5`.

Times are CPU seconds to teach, with the texts' features at hand. SetFit changes the encoder, so its
time includes that. Finished figures are kept in DIR, so a second run goes on where one stopped.
"""

import argparse
import csv
import json
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from perdure import Model

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Lesson = tuple[list[str], list[str]]
Figures = list[float]
"""Accuracy in percent, seconds, the calibration error, and the file's megabytes."""


class Splits:
    def __init__(self, folder: Path, out: Path) -> None:
        self.folder, self.out, self.features = folder, out, cache(self._features)
        self.classes = sorted(set(self.read("train")[1]))

    def read(self, split: str) -> Lesson:
        with (self.folder / f"{split}.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        return [row["text"] for row in rows], [row["label"] for row in rows]

    def _features(self) -> dict[str, np.ndarray]:
        """This also fills perdure's cache, so that its lessons are timed without the encoder."""
        texts = sorted(
            {text for path in self.folder.glob("*.csv") for text in self.read(path.stem)[0]}
        )
        Model().embed(texts, path := self.out / f"{self.folder.name}.npz")
        with np.load(path) as arrays:
            return dict(zip(texts, arrays["x"], strict=True))

    def encoded(self, lesson: Lesson) -> tuple[np.ndarray, np.ndarray]:
        return np.array([self.features()[text] for text in lesson[0]]), np.array(lesson[1])

    def lessons(self, shots: str) -> list[Lesson]:
        if shots == "0":
            return [([], [])]
        if shots == "all":
            return [self.read("train")]
        if shots != "1":
            return [self.read(f"{shots}-shot")]
        texts, labels = self.read("5-shot")
        places = [np.flatnonzero(np.array(labels) == name) for name in self.classes]
        return [([texts[own[n]] for own in places], self.classes) for n in range(5)]


def scored(data: Splits, model: Model, started: float) -> Figures:
    x, truth = data.encoded(data.read("test"))
    model.predict(x[:1])
    seconds = time.process_time() - started
    result = model.evaluate(x, truth)
    model.save(path := data.out / "model.perdure")
    size = path.stat().st_size / 1e6
    path.unlink()
    return [100 * result.accuracy, seconds, result.calibration_error, size]


def perdure(
    data: Splits, lesson: Lesson, names: bool = True, unlabelled: list[str] | None = None
) -> Figures:
    data.features()
    model = Model()
    started = time.process_time()
    if lesson[0]:
        model.learn(*lesson, names=names, pool=unlabelled)
    else:
        model.learn(classes=data.classes, pool=unlabelled)
    return scored(data, model, started)


def skewed_pool(data: Splits) -> list[str]:
    """Each class keeps a share of its rows, which falls evenly in the logarithm from 1 to 1/20."""
    random = np.random.default_rng(0)
    shares = random.permutation(np.geomspace(1, 1 / 20, len(data.classes)))
    kept = dict(zip(data.classes, shares, strict=True))
    rows = zip(*data.read("train"), strict=True)
    return [text for text, label in rows if random.random() < kept[label]]


def half_taught(data: Splits, lesson: Lesson, pool: bool = False) -> Figures:
    """Every other class is taught and tested. The pool still holds them all."""
    data.features()
    rows = [row for row in zip(*lesson, strict=True) if row[1] in data.classes[::2]]
    model, started = Model(), time.process_time()
    model.learn(*map(list, zip(*rows, strict=True)), pool=data.read("train")[0] if pool else None)
    return scored(data, model, started)


def seven_lessons(data: Splits) -> Figures:
    """All rows of `train` and `valid`, with new classes in every lesson."""
    data.features()
    rows = [row for split in ("train", "valid") for row in zip(*data.read(split), strict=True)]
    model, started = Model(), time.process_time()
    for classes in np.array_split(data.classes, 7):
        model.learn(*map(list, zip(*(row for row in rows if row[1] in classes), strict=True)))
    return scored(data, model, started)


def logistic_regression(data: Splits, lesson: Lesson) -> Figures:
    taught, valid, test = map(data.encoded, (lesson, data.read("valid"), data.read("test")))
    started = time.process_time()
    fits = [LogisticRegression(C=c, max_iter=300).fit(*taught) for c in (1, 10, 100, 1e3, 1e4)]
    best = max(fits, key=lambda fit: fit.score(*valid))
    seconds = time.process_time() - started
    return [100 * best.score(*test), seconds]


def setfit(data: Splits, lesson: Lesson) -> Figures:
    """With its paper's 20 pairs of each kind for an example, and otherwise its defaults."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model, (texts, truth) = SetFitModel.from_pretrained(ENCODER), data.read("test")
    settings = TrainingArguments(
        str(data.out / "setfit"), num_iterations=20, report_to="none", save_strategy="no"
    )
    started = time.process_time()
    Trainer(model, settings, Dataset.from_dict({"text": lesson[0], "label": lesson[1]})).train()
    seconds = time.process_time() - started
    return [100 * np.mean(np.array(model.predict(texts)) == truth), seconds]


def mean_over(contender: Callable[[Splits, Lesson], Figures], data: Splits, shots: str) -> Figures:
    return list(np.mean([contender(data, lesson) for lesson in data.lessons(shots)], 0))


def jobs(data: Splits, with_setfit: list[str]) -> Iterator[tuple[str, Callable[[], Figures]]]:
    for shots in ("0", "1", "5", "10", "all"):
        contenders: dict[str, Callable[[Splits, Lesson], Figures]] = {"perdure": perdure}
        if shots != "0":
            contenders["perdure, no names"] = partial(perdure, names=False)
            contenders["logistic regression"] = logistic_regression
        if shots in ("0", "5", "10"):
            contenders["perdure, with a pool"] = partial(perdure, unlabelled=data.read("train")[0])
        if shots in ("5", "10"):
            contenders["perdure, a skewed pool"] = partial(perdure, unlabelled=skewed_pool(data))
            contenders["half the classes"] = half_taught
            contenders["half the classes, with a pool"] = partial(half_taught, pool=True)
        if f"{data.folder.name}:{shots}" in with_setfit:
            contenders["SetFit"] = setfit
        for name, contender in contenders.items():
            yield f"{shots:>3} per class, {name}", partial(mean_over, contender, data, shots)
    yield "train and valid in seven lessons, perdure", partial(seven_lessons, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--setfit", action="append", default=[])
    parser.add_argument("--out", type=Path, default=Path("results/intents"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for folder in sorted(arguments.folder.iterdir()):
        print(f"{folder.name}: accuracy, seconds, calibration error, MB")
        kept = arguments.out / f"{folder.name}.json"
        done = json.loads(kept.read_text()) if kept.exists() else {}
        for title, job in jobs(Splits(folder, arguments.out), arguments.setfit):
            if title not in done:
                done[title] = job()
                kept.write_text(json.dumps(done, indent=1))
            figures = zip(done[title], (1, 1, 3, 1), strict=False)
            print(f"  {title:44}", *(f"{n:6.{digits}f}" for n, digits in figures), flush=True)


if __name__ == "__main__":
    main()
