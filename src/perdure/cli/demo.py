"""`perdure demo`: both uses of the library, on the embedded digits."""

import warnings
from pathlib import Path

import typer

from perdure.cli.research import Out, finish
from perdure.cli.terminal import print_table, progress_bar
from perdure.errors import PerdureWarning

app = typer.Typer()

LESSONS = [(0, 1), (2, 3), (4, 5), (6, 7), (8, 9)]


@app.command()
def demo(out: Out = Path("perdure-demo")) -> None:
    """See both uses in under a minute, with no download."""
    from perdure.bench import sweep
    from perdure.bench.experiment import Experiment
    from perdure.bench.results import ResultFolder

    print(
        "1. Research: three heads learn 20 tasks in turn, each with its own order of the pixels.\n"
    )
    with progress_bar() as bar:
        sweep.run(Experiment("permuted", data="digits"), out, jobs=1, progress=bar)
    sections = [one for one in ResultFolder(out).sections() if one.name == sweep.RUN_SECTION]
    finish(out, sections, f"Saved the plot {out / 'task1.png'}.")
    print("2. Practice: one classifier is taught the digits two at a time, without the old data.")
    print("Test accuracy in percent, with no task id:\n")
    pairs = [f"{first} and {second}" for first, second in LESSONS]
    with warnings.catch_warnings(action="ignore", category=PerdureWarning):  # mlp is to forget.
        rows = _lessons("exact") + _lessons("mlp")[-1:]
    print_table(["Learner", "After lesson", *pairs], rows, 2)


def _lessons(head: str) -> list[list[str]]:
    """A row for each lesson, with the accuracy on every pair of digits taught so far."""
    import numpy as np

    from perdure.bench.loading import load_dataset
    from perdure.estimator import ContinualClassifier

    digits, classifier, rows = load_dataset("digits"), ContinualClassifier(head=head), []
    for count, lesson in enumerate(LESSONS, 1):
        taught = np.isin(digits.y_train, lesson)
        classifier.partial_fit(digits.x_train[taught], digits.y_train[taught])
        right = classifier.predict(digits.x_test) == digits.y_test
        cells = [f"{100 * right[np.isin(digits.y_test, pair)].mean():.1f}" for pair in LESSONS]
        rows.append([head, str(count), *cells[:count], *[""] * (len(LESSONS) - count)])
    return rows
