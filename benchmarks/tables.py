"""Mixed tables: accuracy when taught by class or from two texts, and the cost of many rows.

    OMP_NUM_THREADS=1 python benchmarks/tables.py accuracy FOLDER
    OMP_NUM_THREADS=1 python benchmarks/tables.py halves BANKING77
    OMP_NUM_THREADS=1 python benchmarks/tables.py rows [--keep-code]

FOLDER holds pairs NAME-train.csv and NAME-test.csv, with the class in the column `label`, and
BANKING77 holds that data set's train.csv and test.csv. Perdure runs with default settings. The
first two need pandas, and `accuracy` also River.
"""

import argparse
import random
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

from teaching_rows import ROWS, cost

BOOSTING_SEEDS = range(3)


def perdure_by_class(train: Any, test: Any) -> float:
    from perdure import Model

    model = Model()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "rows.csv")
        for _, lesson in train.groupby("label"):
            lesson.to_csv(path, index=False)
            model.learn(path, label="label")
        test.to_csv(path, index=False)
        return model.evaluate(path).accuracy


def boosting_at_once(train: Any, test: Any) -> float:
    """With its own handling of categories and of empty cells."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    words = train.drop(columns="label").select_dtypes(exclude=["number", "bool"])
    kinds = {name: words[name].astype("category").dtype for name in words}
    x, x_test = (rows.drop(columns="label").astype(kinds) for rows in (train, test))
    boosted = (HistGradientBoostingClassifier(random_state=seed) for seed in BOOSTING_SEEDS)
    return mean(one.fit(x, train["label"]).score(x_test, test["label"]) for one in boosted)


def river_by_class(train: Any, test: Any) -> float:
    """GaussianNB takes numbers only, and an empty cell is left out of its row."""
    from river.naive_bayes import GaussianNB

    def examples(rows: Any) -> list[tuple[dict[str, float], object]]:
        numbers = rows.drop(columns="label").select_dtypes(["number", "bool"]).astype(float)
        records = ({k: v for k, v in row.items() if v == v} for row in numbers.to_dict("records"))
        return list(zip(records, rows["label"], strict=True))

    model = GaussianNB()
    for x, y in examples(train.sort_values("label", kind="stable")):
        model.learn_one(x, y)
    return mean(model.predict_one(x) == y for x, y in examples(test))


def accuracy(folder: Path) -> None:
    import pandas as pd

    contenders: dict[str, Callable[[Any, Any], float]] = {
        "perdure, by class": perdure_by_class,
        "HistGradientBoosting, at once": boosting_at_once,
        "River GaussianNB, by class": river_by_class,
    }
    scores = {}
    for path in sorted(folder.glob("*-train.csv")):
        name = path.name.removesuffix("-train.csv")
        train, test = pd.read_csv(path), pd.read_csv(folder / f"{name}-test.csv")
        scores[name] = {who: 100 * score(train, test) for who, score in contenders.items()}
    if not scores:
        raise SystemExit(f"{folder} holds no NAME-train.csv.")
    table = pd.DataFrame(scores)
    print(table.assign(mean=table.mean(axis=1)).round(1).to_string())


def halves(folder: Path) -> None:
    """Whole questions, against their halves in two columns beside a random category."""
    import pandas as pd

    from perdure import Model

    draw = random.Random(0)
    channels = ["web", "app", "phone", "mail", "branch", "chat", "sms", "bot"]

    def halved(row: Any) -> dict[str, str]:
        words = row.text.split()
        middle = (len(words) + 1) // 2
        texts = {"start": " ".join(words[:middle]), "end": " ".join(words[middle:])}
        return texts | {"channel": draw.choice(channels), "category": row.category}

    whole = [pd.read_csv(folder / f"{part}.csv") for part in ("train", "test")]
    split = [[halved(row) for row in rows.itertuples()] for rows in whole]
    for name, (train, test) in {"whole": whole, "halves and noise": split}.items():
        model = Model()
        model.learn(train, label="category")
        print(f"{name:17} {model.evaluate(test).accuracy:.1%}  {model.description}")


def write_mixed(path: Path, rows: int) -> None:
    """Four numbers and two categories with empty cells, and a code that no two rows share."""
    draw = random.Random(0)
    with path.open("w") as file:
        print("a,b,c,d,colour,shop,code,label", file=file)
        for row in range(rows):
            label = draw.randrange(5)
            cells = [f"{draw.gauss(label * step, 2):.3f}" for step in (1, -1, 0.5, 0)]
            cells += [f"hue {label + draw.randrange(3)}", f"shop {draw.randrange(200)}"]
            kept = ("" if draw.random() < 0.05 else cell for cell in cells)
            print(*kept, f"K0-{row:x}", f"c{label}", sep=",", file=file)


def rows(keep_code: bool) -> None:
    """The cost of `perdure learn`, which leaves the code out unless it is named as a category."""
    flags = ("--category", "code") if keep_code else ()
    first = None
    with tempfile.TemporaryDirectory() as scratch:
        for count in ROWS:
            write_mixed(table := Path(scratch, "rows.csv"), count)
            seconds, megabytes = cost("learn", Path(scratch, f"{count}.perdure"), table, *flags)
            first = first or (seconds, megabytes)
            print(
                f"{count:>9,} rows {seconds:6.1f} s ({seconds / first[0]:.1f}×)"
                f" {megabytes:5.0f} MB ({megabytes / first[1]:.2f}×)",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("accuracy").add_argument("folder", type=Path)
    parts.add_parser("halves").add_argument("folder", type=Path)
    parts.add_parser("rows").add_argument("--keep-code", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.part == "accuracy":
        accuracy(arguments.folder)
    elif arguments.part == "halves":
        halves(arguments.folder)
    else:
        rows(arguments.keep_code)


if __name__ == "__main__":
    main()
