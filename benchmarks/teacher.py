"""A simulation: the teacher is a stand-in on 127.0.0.1 that replies with the data's own labels.

    python benchmarks/teacher.py TRAIN.csv TEST.csv [pool|stream]

Each file has a text and then its label. Both runs start from the classes' names alone. `pool`
spends a budget on the training texts, and `stream` sends them to the service, shuffled.
"""

import argparse
import csv
import random
import sys
import tempfile
from pathlib import Path

import numpy as np

from perdure.model import Model

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from service.serving import post, running
from service.stand_in import labelled, teaching


def read(path: Path) -> list[list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("kind", nargs="?", choices=["pool", "stream"], default="pool")
    parser.add_argument("--budget", type=int, default=500, help="for the pool")
    parser.add_argument("--batch", type=int, default=1, help="texts in each request of the stream")
    arguments = parser.parse_args()
    rows, model = read(arguments.train), Model()
    truth = {" ".join(text.split()): label for text, label in rows}
    random.Random(0).shuffle(rows)
    texts, classes = [text for text, _ in rows], sorted({*truth.values()})
    with (
        teaching(lambda cells: labelled(truth[" ".join(cells["text"].split())])) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        teacher = {"teacher": server.url, "teacher_model": "stand-in"}
        if arguments.kind == "pool":
            replies = Path(folder, "replies")
            model.learn(texts, classes=classes, budget=arguments.budget, replies=replies, **teacher)
            accuracy = model.evaluate(*map(list, zip(*read(arguments.test), strict=True))).accuracy
            print(f"{len(server.requests):,} requests give a test accuracy of {accuracy:.1%}.")
            return
        model.learn(classes=classes)
        model.save(path := Path(folder, "model.perdure"))
        answers = []
        with running(path, budget=len(texts), **teacher) as client:
            for start in range(0, len(texts), arguments.batch):
                inputs = texts[start : start + arguments.batch]
                answers += post(client, "/predict", inputs=inputs)["answers"]
            estimate = client.get("/info").json()["teacher"]["agreement"]
    asked = np.array([one["by"] == "teacher" for one in answers])
    agreed = np.array([x["label"] == label for x, (_, label) in zip(answers, rows, strict=True)])
    for name, span in (
        ("All", ...),
        ("First 1,000", slice(1000)),
        ("Last 1,000", slice(-1000, None)),
    ):
        print(f"{name}: {asked[span].mean():.1%} asked, {agreed[span].mean():.1%} agree.")
    print(
        f"{len(server.requests):,} requests. Its own estimate for the last 1,000: {estimate:.1%}."
    )


if __name__ == "__main__":
    main()
