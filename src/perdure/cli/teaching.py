"""The commands that teach, use and look after a model file."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from perdure.cli import teaching_output as output
from perdure.cli.interruption import interruptible
from perdure.cli.teaching_flags import NEW_MODEL, with_reading, with_settings
from perdure.cli.terminal import progress_bar, say
from perdure.errors import PerdureError

if TYPE_CHECKING:
    from perdure.model import Model

app = typer.Typer()

_PANEL = "Teach a classifier"
_LITERAL_LABELS = {"ignore_unknown_options": True}  # So that a class may be called -1.


ModelPath = Annotated[Path, Argument(metavar="MODEL", help="The model file.")]
DataPath = Annotated[
    Path,
    Argument(
        metavar="DATA",
        help="A folder of pictures, a picture, or CSV, TSV, Parquet, JSON Lines, xlsx or npz.",
    ),
]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@contextmanager
def _editing(
    path: Path, device: str = "cpu", new: dict[str, Any] | None = None, like: Path | None = None
) -> Iterator["Model"]:
    """Yield the model at `path` to change, or one with the settings `new` if there is none."""
    with interruptible(path) as commit, progress_bar() as progress:
        from perdure.model import Model

        fresh = None
        if like and path.exists():
            raise PerdureError(f"--like sets up a new model, but {path} exists already.")
        if like:
            fresh = Model.load(like, device, progress).blank()
        elif new is not None and not path.exists():
            fresh = Model(device=device, progress=progress, **new)
        with Model.editing(path, fresh, device, progress) as model:
            model.require_settings(**new or {})
            yield model
            commit()


@contextmanager
def _using(path: Path | None, device: str = "cpu", bar: bool = True) -> Iterator["Model"]:
    from perdure.model import Model

    with ExitStack() as stack:
        model = Model.load(path, device, to_predict=True) if path else Model(device=device)
        if bar:
            model.progress = stack.enter_context(progress_bar())
        yield model


@app.command(rich_help_panel=_PANEL)
@with_settings
@with_reading
def learn(
    path: ModelPath,
    data: DataPath,
    undo: Annotated[bool, Option("--undo", help="Subtract DATA, an earlier lesson.")] = False,
    force: Annotated[
        bool, Option("--force", help="Teach a lesson again, or undo rows that are no whole lesson.")
    ] = False,
    device: Device = "auto",
    like: Annotated[
        Path | None,
        Option(
            metavar="MODEL",
            help="Take another model's settings and scales, to merge with it later.",
            rich_help_panel=NEW_MODEL,
        ),
    ] = None,
    *,
    reading: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Teach MODEL the classes in DATA. The first lesson creates it."""
    if undo:
        with _editing(path, device, like=like) as model:
            model.require_settings(**settings)
            before = set(model.classes)
            counts = model.undo(data, force=force, **reading)
        output.show_undo(counts, sorted(before.difference(model.classes)))
    else:
        with _editing(path, device, settings, like) as model:
            is_first = not model.classes
            report = model.learn(data, force=force, **reading)
        output.show_lesson(report, model.description if is_first else None)
    output.show_totals(path, model)


@app.command(rich_help_panel=_PANEL)
@with_reading
def predict(
    path: ModelPath,
    data: DataPath,
    min_confidence: Annotated[
        float, Option(metavar="P", help="Answer 'unknown' below this probability, from 0 to 1.")
    ] = 0.0,
    unknown: Annotated[str, Option(metavar="WORD", help="What to answer instead.")] = "unknown",
    top: Annotated[int, Option(metavar="N", help="List the N most probable classes.")] = 1,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Print CSV with a label and a confidence for each row or picture of DATA."""
    # On a terminal the rows themselves show the progress, and a bar would cut through them.
    with _using(path, device, bar=not sys.stdout.isatty()) as model:
        answers = model.answers(data, top=top, min_confidence=min_confidence, **reading)
        answers.write_csv(output.csv_stream(), unknown)


@app.command(rich_help_panel=_PANEL)
@with_reading
def evaluate(
    path: ModelPath,
    data: DataPath,
    as_json: AsJson = False,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Where the confusion plot goes. By default, beside MODEL."),
    ] = None,
    no_plot: Annotated[bool, Option("--no-plot", help="Draw no plot.")] = False,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Score MODEL on labelled DATA, class by class, and plot its confusions."""
    if plot:
        from perdure.teaching.confusion_plot import check_format

        check_format(plot)
    with _using(path, device) as model:
        evaluation = model.evaluate(data, **reading)
    if as_json:
        print(json.dumps(evaluation.to_json(), indent=2))
    else:
        output.show_evaluation(evaluation)
    if no_plot:
        return
    target = plot or path.with_name(f"{path.stem}-confusion.png")
    try:
        evaluation.plot(target)
        say(f"The confusion plot is in {target}.")
    except OSError as error:
        if plot:
            raise
        say(f"Warning: Could not save {target} ({error.strerror}). Choose a place with --plot.")


@app.command(rich_help_panel=_PANEL)
def info(path: ModelPath, as_json: AsJson = False) -> None:
    """Show a model's classes, lessons and size, and what it retains about the data."""
    with _using(path, bar=False) as model:
        facts = model.info() | {"file_bytes": path.expanduser().stat().st_size}
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        output.show_info(facts, model.description)


@app.command(rich_help_panel=_PANEL)
@with_reading
def embed(
    data: DataPath,
    out: Annotated[Path, Argument(metavar="OUT.npz", help="The file to write.")],
    like: Annotated[
        Path | None, Option(metavar="MODEL", help="Use this model's encoder and columns.")
    ] = None,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Save the features of DATA, to learn from or to feed to an exported model."""
    if out.exists() and data.exists() and out.samefile(data):
        raise PerdureError(f"{out} is the data itself. Choose another name for the features.")
    with _using(like, device) as model:
        rows, width = model.embed(data, out, **reading)
    output.show(f"Saved {output.counted(rows, 'row')} of {width:,} features in {out}.")


@app.command(rich_help_panel=_PANEL)
def merge(
    out: Annotated[Path, Argument(metavar="OUT", help="A new file, or one of the models.")],
    paths: Annotated[list[Path], Argument(metavar="MODEL MODEL...", help="The models to add up.")],
    force: Annotated[bool, Option("--force", help="Let a shared lesson count double.")] = False,
    device: Device = "auto",
) -> None:
    """Add up models that were taught separately into the one that all their data would give."""
    if len(paths) < 2:
        raise PerdureError("Name the file to write, and then at least two models to merge.")
    with interruptible(out) as commit:
        from perdure.model import Model
        from perdure.storage import locked

        with locked(out):
            if out.exists() and out.resolve() not in [path.resolve() for path in paths]:
                raise PerdureError(
                    f"{out} exists, and the merge would replace it. Choose a new name, or list it "
                    "among the models too."
                )
            model = Model.load(paths[0], device)
            for path in paths[1:]:
                other = Model.load(path, device)
                try:
                    model.merge(other, force=force)
                except PerdureError as error:
                    raise PerdureError(f"At {path}: {error}") from error
            commit()
            model.save(out)
    output.show_totals(out, model)


@app.command(rich_help_panel=_PANEL, context_settings=_LITERAL_LABELS)
def rename(
    path: ModelPath,
    old: Annotated[str, Argument(metavar="OLD", help="The class.")],
    new: Annotated[str, Argument(metavar="NEW", help="Its new name.")],
    pool: Annotated[bool, Option("--pool", help="If NEW is a class, make the two one.")] = False,
) -> None:
    """Give a class another name."""
    with _editing(path) as model:
        model.rename(old, new, pool=pool)
    output.show(f"{old!r} is now {new!r}.")
    output.show_totals(path, model)


@app.command(rich_help_panel=_PANEL, context_settings=_LITERAL_LABELS)
def drop(
    path: ModelPath, name: Annotated[str, Argument(metavar="CLASS", help="The class.")]
) -> None:
    """Stop a class from being predicted. It erases nothing; `learn --undo` does."""
    with _editing(path) as model:
        model.drop(name)
    output.show(f"{name!r} is no longer predicted. What its examples taught is still in the model.")
    output.show_totals(path, model)


@app.command(rich_help_panel=_PANEL)
def revert(path: ModelPath) -> None:
    """Take back the last learn, drop, rename or merge. Reverting again brings it back."""
    with interruptible(path) as commit:
        from perdure.model import Model

        commit()
        model = Model.revert(path)
    output.show("Took back the last change. Reverting again brings it back.")
    output.show_totals(path, model)


@app.command(rich_help_panel=_PANEL)
def export(
    path: ModelPath, out: Annotated[Path, Argument(metavar="OUT.onnx", help="The file to write.")]
) -> None:
    """Write one ONNX file from features to probabilities, with the class names inside."""
    with _using(path, bar=False) as model:
        model.export(out)
    classes = output.counted(len(model.classes), "class")
    output.show(f"Saved {out}, from {model.description.n_features:,} features to {classes}.")
