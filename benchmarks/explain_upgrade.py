"""How faithful `explain` is, and how much `upgrade` keeps, on real texts.

    python benchmarks/explain_upgrade.py --banking DIR --languages DIR [--only PART ...]

`--banking` holds Banking77's 10-shot.csv, train.csv and test.csv, and `--languages` SIB-200's
eng-train.csv and the test files, such as deu-test.csv. All have the columns `text` and `label`.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from perdure import Model, PerdureWarning

MPNET = "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def taught(rows: pd.DataFrame, **options: str) -> Model:
    model = Model()
    model.learn(list(rows.text), list(rows.label), **options)
    return model


def accuracy(model: Model, rows: pd.DataFrame) -> str:
    """Through the feature cache, so that a second run is quick."""
    return (
        f"{model.evaluate(model.read(list(rows.text), list(rows.label), cache=True)).accuracy:.1%}"
    )


def words(banking: Path) -> None:
    random = np.random.default_rng(0)
    texts = list(pd.read_csv(banking / "test.csv").sample(400, random_state=0).text)
    for name in ("10-shot", "train"):
        model, named, drawn = taught(pd.read_csv(banking / f"{name}.csv")), [], []
        found = list(model.explain(texts))
        for text, one in zip(texts, found, strict=True):
            gone = {span for reason in one.reasons[: len(one.because)] for span in reason.spans}
            kept = (c for at, c in enumerate(text) if not any(a <= at < b for a, b in gone))
            named.append("".join(kept).strip() or ".")
            for _ in range(3):
                left = np.sort(random.permutation(len(text.split()))[3:])
                drawn.append(" ".join(np.array(text.split())[left]) or ".")
        answers = np.array([one.label for one in found])
        ours = np.mean(answers != model.predict(named))
        chance = np.mean(answers.repeat(3) != model.predict(drawn))
        print(f"{name}: named words change {ours:.1%} of the answers, and random ones {chance:.1%}")


def speed(banking: Path) -> None:
    model, test = taught(pd.read_csv(banking / "10-shot.csv")), pd.read_csv(banking / "test.csv")
    short = list(test.sample(60, random_state=0).text)
    for title, texts in (
        ("questions", short),
        ("ten joined", [" ".join(short[n::6]) for n in range(6)]),
    ):
        seconds = np.zeros((len(texts), 2))
        for row, text in enumerate(texts):
            for column, ask in enumerate((model.answers, model.explain)):
                start = time.process_time()
                list(ask([text]))
                seconds[row, column] = time.process_time() - start
        ratios = seconds[:, 1] / seconds[:, 0]
        print(
            f"Explaining {title}: {np.median(ratios):.1f} predictions, at most {ratios.max():.1f}"
        )


def planted(banking: Path) -> None:
    """One example at a time gets another label. A case is a right answer that turns into it."""
    shots, test = (pd.read_csv(banking / name) for name in ("10-shot.csv", "test.csv"))
    clean, random, hits = taught(shots), np.random.default_rng(0), []
    source = clean.read(list(test.text), use="ignored", cache=True)
    x = np.concatenate([source.featurise(rows) for rows in source.rows()])
    classes = np.array(clean.classes)
    before = clean.state.margins(x).argmax(1)
    for row in random.permutation(len(shots))[:150]:
        model, (text, label) = clean.holding(clean.state), shots[["text", "label"]].iloc[row]
        ranking = next(iter(clean.answers([text], top=77))).ranking
        others = [name for name, _ in ranking if name != label]
        model.learn([text], [wrong := str(random.choice(others[: 3 if row % 2 else None]))])
        own = np.flatnonzero((test.label == label) & (classes[before] == label))
        broken = own[classes[model.state.margins(x[own]).argmax(1)] == wrong]
        for one in (
            model.explain(list(test.text[broken]), examples=list(shots.text)) if len(broken) else ()
        ):
            hits.append(row in [example.row for example in one.examples])
    print(f"The planted label is among the examples in {sum(hits)} of {len(hits)} cases")


def mpnet(banking: Path) -> None:
    shots, train, test = (pd.read_csv(banking / f"{x}.csv") for x in ("10-shot", "train", "test"))
    dump = train[~train.text.isin(shots.text)].sample(3_000, random_state=0)
    for title, rows in (("10-shot", shots), ("the other rows", train[~train.text.isin(dump.text)])):
        model = taught(rows)
        before, report = accuracy(model, test), model.upgrade(list(dump.text), encoder=MPNET)
        print(f"Taught {title} ({len(rows):,}): from {before} to {accuracy(model, test)}. {report}")


def languages(folder: Path) -> None:
    train = pd.read_csv(folder / "eng-train.csv").sample(frac=1, random_state=0)
    tests = {name: pd.read_csv(folder / f"{name}-test.csv") for name in ("eng", "deu")}
    for title, rows, dump in (("its own", train, train), ("other", train[:350], train[350:])):
        model = taught(rows)
        before = {name: accuracy(model, test) for name, test in tests.items()}
        model.upgrade(list(dump.text), encoder=MULTILINGUAL)
        after = {name: accuracy(model, test) for name, test in tests.items()}
        print(f"With {title} English texts: from {before} to {after}")
    model, afresh = taught(train), taught(train, encoder=MULTILINGUAL)
    model.upgrade(list(train.text[::-1]), encoder=MULTILINGUAL)
    first, second = (one.predict_proba(list(tests["deu"].text)) for one in (model, afresh))
    print(f"Against a model taught afresh, probabilities differ by {abs(first - second).max():.1e}")


def main() -> None:
    parts = {part.__name__: part for part in (words, speed, planted, mpnet, languages)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--banking", type=Path)
    parser.add_argument("--languages", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", PerdureWarning)
    for name in arguments.only:
        if folder := arguments.languages if name == "languages" else arguments.banking:
            parts[name](folder)


if __name__ == "__main__":
    main()
