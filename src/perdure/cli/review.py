"""The commands that judge a model or its data: what is right, what to label, what to doubt."""

import json
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from perdure.cli import review_output as output
from perdure.cli.opening import AsJson, DataPath, Device, Like, ModelPath, editing, using
from perdure.cli.teaching_flags import with_reading
from perdure.cli.teaching_output import counted, csv_stream
from perdure.cli.terminal import say
from perdure.errors import PerdureError

app = typer.Typer()

_PANEL = "Review a classifier"


@app.command(rich_help_panel=_PANEL)
@with_reading
def evaluate(
    path: ModelPath,
    data: DataPath,
    against: Annotated[
        Path | None,
        Option(metavar="MODEL", help="List what was fixed and broken since this other model."),
    ] = None,
    as_json: AsJson = False,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Where the confusion plot goes. By default, beside MODEL."),
    ] = None,
    no_plot: Annotated[bool, Option("--no-plot", help="Draw no plots.")] = False,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Score MODEL on labelled DATA, class by class, and plot its confusions and reliability."""
    from perdure.model import Model

    if plot:
        from perdure.analysis.plots import check_format

        check_format(plot)
    with using(path, device) as model:
        other = Model.load(against, device, model.progress, to_predict=True) if against else None
        evaluation = model.evaluate(data, against=other, **reading)
    if as_json:
        print(json.dumps(evaluation.to_json(), indent=2))
    else:
        output.show_evaluation(evaluation)
    if no_plot:
        return
    if not find_spec("matplotlib"):
        say('For plots, run in your clone of perdure: pip install ".[plots]"')
        return
    first = plot or path.with_name(f"{path.stem}-confusion.png")
    second = first.with_stem(f"{first.stem.removesuffix('-confusion')}-reliability")
    if evaluation.multi_label:
        _draw("reliability", evaluation.plot_reliability, plot or second, is_asked=bool(plot))
    else:
        _draw("confusion", evaluation.plot, first, is_asked=bool(plot))
        _draw("reliability", evaluation.plot_reliability, second, is_asked=False)


def _draw(kind: str, plot: Callable[[Path], None], target: Path, is_asked: bool) -> None:
    """A plot that nobody asked for by name cannot fail the command."""
    try:
        plot(target)
        say(f"The {kind} plot is in {target}.")
    except (OSError, PerdureError) as error:
        if is_asked:
            raise
        why = (
            f"Could not save {target} ({error.strerror})." if isinstance(error, OSError) else error
        )
        say(f"Warning: {why} Choose a place with --plot.")


@app.command(rich_help_panel=_PANEL)
@with_reading
def suggest(
    path: ModelPath,
    data: DataPath,
    n: Annotated[int, Option("-n", metavar="N", help="How many rows to pick.")] = 50,
    new: Annotated[
        bool, Option("--new", help="Look for classes that the model lacks, in groups.")
    ] = False,
    skip: Annotated[
        list[Path] | None,
        Option(metavar="DATA", help="Rows not to pick, beside taught ones. It can be repeated."),
    ] = None,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Print CSV with the rows of DATA that are most worth labelling. Filled in, it is a lesson."""
    with using(path, device) as model:
        suggestions = model.suggest(data, n, new=new, skip=skip or (), **reading)
    suggestions.write_csv(csv_stream())
    if suggestions.taught:
        say(f"Left out {counted(suggestions.taught, 'taught row')}.")


@app.command(rich_help_panel=_PANEL)
@with_reading
def explain(
    path: ModelPath,
    data: DataPath,
    examples: Annotated[
        Path | None,
        Option(metavar="DATA", help="Also give the taught rows in this that pushed each answer."),
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also draw them on a page.")] = None,
    unknown: Annotated[str, Option(help="The label of a row that is not answered.")] = "unknown",
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Print CSV with each row's answer, and the words, regions or columns that favour it."""
    from perdure.analysis.markup import require_page_name

    if html:
        require_page_name(html)
    with using(path, device, bar=not sys.stdout.isatty(), whole=bool(examples)) as model:
        found = model.explain(data, examples=examples, **reading)
        found = found.kept() if html else found
        found.write_csv(csv_stream(), unknown)
    if html:
        found.write_html(html)
        say(f"The page is in {html}.")


@app.command(rich_help_panel=_PANEL)
@with_reading
def audit(
    data: DataPath,
    n: Annotated[int, Option("-n", metavar="N", help="The most rows to list.")] = 10_000,
    like: Like = None,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Print CSV with the rows of DATA, from the label that is likeliest to be wrong downwards."""
    with using(like, device, whole=True) as model:
        found = model.audit(data, n=n, **reading)
    found.write_csv(csv_stream())
    output.say_audit(found)


@app.command(rich_help_panel=_PANEL)
@with_reading
def calibrate(
    path: ModelPath,
    data: DataPath,
    precision: Annotated[
        float | None,
        Option(metavar="SHARE", help="Store the thresholds that reach this, such as 0.95."),
    ] = None,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Fit MODEL's confidence on labelled DATA that it was not taught."""
    with editing(path, device) as model:
        report = model.calibrate(data, precision=precision, **reading)
    output.show_calibration(report)
