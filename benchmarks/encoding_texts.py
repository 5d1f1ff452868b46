"""Accuracy with default settings in other languages, and on questions behind a long greeting.

    python benchmarks/encoding_texts.py languages FOLDER   # LANGUAGE-train.csv, LANGUAGE-test.csv
    python benchmarks/encoding_texts.py greeting FOLDER    # train.csv, test.csv

The files have the columns `text` and `label`. A greeting is drawn anew for each question from 40
model-written sentences, until it has 300 tokens. `unseen` tests on other sentences than it teaches.
"""

import argparse
import csv
import random
from pathlib import Path

from perdure import Model
from perdure.encoders.loading import load_text_encoder

GREETINGS = Path(__file__).with_name("greetings.txt").read_text().splitlines()
CLASSES, TAUGHT, TESTED, TOKENS = 77, 20, 10, 300


def languages(folder):
    for train in sorted(folder.glob("*-train.csv")):
        model = Model()
        model.learn(train)
        test = train.with_name(train.name.replace("-train", "-test"))
        accuracy = model.evaluate(model.read(test, cache=True)).accuracy
        print(f"{train.name[:-10]:6} {100 * accuracy:5.1f}  {model.description.encoder.name}")


def rows_of(path, each):
    with path.open(newline="", encoding="utf-8") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    names = sorted({label for _, label in rows})[:CLASSES]
    return [row for name in names for row in [row for row in rows if row[1] == name][:each]]


def greeting(folder):
    parts = rows_of(folder / "train.csv", TAUGHT), rows_of(folder / "test.csv", TESTED)
    reader, draw = load_text_encoder().read, random.Random(0)
    tokens = {sentence: len(reader.tokens(sentence)) - 2 for sentence in GREETINGS}

    def greeted(text, sentences):
        chosen, unused = [], draw.sample(sentences, len(sentences))
        while sentences and sum(tokens[sentence] for sentence in chosen) < TOKENS:
            chosen.append(unused[len(chosen) % len(unused)])
        return " ".join([*chosen, text])

    cases = {
        "bare": ([], []),
        "greeted": (GREETINGS, GREETINGS),
        "unseen": (GREETINGS[:20], GREETINGS[20:]),
    }
    for name, pools in cases.items():
        train, test = (
            ([greeted(text, pool) for text, _ in rows], [label for _, label in rows])
            for rows, pool in zip(parts, pools, strict=True)
        )
        model = Model()
        model.learn(*train)
        accuracy = model.evaluate(model.read(*test, cache=True)).accuracy
        print(f"{name:8} {100 * accuracy:5.1f}", flush=True)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (languages, greeting)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    jobs[given.job](given.folder)
