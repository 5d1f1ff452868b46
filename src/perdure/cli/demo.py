"""`perdure demo`: both uses of the library, on the embedded digits."""

import sys
import tempfile
import threading
import warnings
import webbrowser
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from perdure.cli.research import Out
from perdure.cli.research_output import finish
from perdure.cli.serve import Port, announce
from perdure.cli.terminal import print_table, progress_bar
from perdure.errors import PerdureWarning

app = typer.Typer()

LESSONS = [(0, 1), (2, 3), (4, 5), (6, 7), (8, 9)]


@app.command()
def demo(
    out: Out = Path("perdure-demo"),
    serve: Annotated[bool, Option("--serve", help="Teach it the digits on a page.")] = False,
    port: Port = 8000,
) -> None:
    """See both uses in under a minute, with no download."""
    if serve:
        _serve_digits(out, port)
    else:
        _show_both_uses(out)


def _serve_digits(out: Path, port: int) -> None:
    """The training digits are the pool, without their labels. The model in `out` carries on."""
    import numpy as np

    from perdure import service
    from perdure.bench.loading import load_dataset
    from perdure.model import Model

    def ready(address: str) -> None:
        announce(address)
        if sys.stdout.isatty():  # A browser that runs in the terminal would hold up the service.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    digits = load_dataset("digits")
    with tempfile.TemporaryDirectory() as folder:
        pool, held_out = Path(folder, "digits.npz"), Path(folder, "test-digits.npz")
        np.savez(pool, x=digits.x_train)
        np.savez(held_out, x=digits.x_test, y=digits.y_test)
        service.serve(
            out / "digits.perdure",
            port=port,
            on_ready=ready,
            pool=pool,
            check=held_out,
            new=Model(scaling="rows"),
            pixels=(8, 8, 1),
        )


def _show_both_uses(out: Path) -> None:
    print("1. Research: three heads learn 20 tasks in turn, each with its own order of the pixels.")
    if has_networks := bool(find_spec("torch")):
        print()
        _compare_heads(out)
    else:
        print('It needs PyTorch. In your clone of perdure, run: pip install ".[research]"\n')
    print("2. Practice: one classifier is taught the digits two at a time, without the old data.")
    print("Test accuracy in percent, with no task id:\n")
    pairs = [f"{first} and {second}" for first, second in LESSONS]
    with warnings.catch_warnings(action="ignore", category=PerdureWarning):  # mlp is to forget.
        rows = _lessons("exact") + (_lessons("mlp")[-1:] if has_networks else [])
    print_table(["Learner", "After lesson", *pairs], rows, 2)


def _compare_heads(out: Path) -> None:
    from perdure.bench.running import sweep
    from perdure.bench.running.experiment import Experiment
    from perdure.formats.results import Section

    experiment = Experiment("permuted", data="digits")
    with sweep.opened(out) as folder, progress_bar() as bar:
        group = sweep.run_into(folder, experiment, sweep.Resources(jobs=1), bar)
        sweep.publish(folder, group)
    finish(out, [Section("run", group.title, [group])], f"Saved the plot {out / 'task1.png'}.")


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
