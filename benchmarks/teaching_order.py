"""How far the answers of `exact` on a table depend on which lesson came first.

    python benchmarks/teaching_order.py [DIR]

Each table is taught one class per lesson in both orders, and as one lesson. DIR holds further
tables, as NAME-train.csv and NAME-test.csv with the class in `label`.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.model_selection import train_test_split

from perdure.model import Model


def compare(title: str, train: pd.DataFrame, test: pd.DataFrame) -> float:
    """The share of answers that differ from the one-lesson model's, as a mean of both orders."""
    by_class = [rows for _, rows in train.groupby("label")]
    answers = []
    for lessons in ([train], by_class, by_class[::-1]):
        model = Model()
        for lesson in lessons:
            model.learn(lesson, label="label")
        answers.append(np.array(model.predict(test.drop(columns="label")), str))
    accuracies = " ".join(f"{(one == test['label'].astype(str)).mean():.1%}" for one in answers)
    differing = float(np.mean([one != answers[0] for one in answers[1:]]))
    print(
        f"{title:14} at once, in order, reversed: {accuracies}; {differing:.1%} differ", flush=True
    )
    return differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    folder, shares = parser.parse_args().folder, []
    for path in sorted(folder.glob("*-train.csv")) if folder else []:
        name = path.name.removesuffix("-train.csv")
        shares.append(compare(name, pd.read_csv(path), pd.read_csv(folder / f"{name}-test.csv")))
    for load in (load_iris, load_wine, load_breast_cancer):
        table = load(as_frame=True).frame.rename(columns={"target": "label"})
        parts = train_test_split(table, test_size=0.3, stratify=table["label"], random_state=0)
        shares.append(compare(load.__name__.removeprefix("load_"), *parts))
    print(f"On average {np.mean(shares):.1%} of the answers differ, and at most {max(shares):.1%}.")


if __name__ == "__main__":
    main()
