"""The commands that teach, use and look after a model file."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from perdure.cli import teaching_output as output
from perdure.cli.interruption import interruptible
from perdure.cli.opening import (
    TEACHING_PANEL,
    AsJson,
    DataPath,
    Device,
    Like,
    ModelPath,
    editing,
    using,
)
from perdure.cli.teaching_flags import NEW_MODEL, with_reading, with_settings
from perdure.errors import PerdureError

app = typer.Typer()

_LITERAL_LABELS = {"ignore_unknown_options": True}  # So that a class may be called -1.


@app.command(rich_help_panel=TEACHING_PANEL)
@with_settings
@with_reading
def learn(
    path: ModelPath,
    data: DataPath,
    undo: Annotated[bool, Option("--undo", help="Subtract DATA, an earlier lesson.")] = False,
    force: Annotated[
        bool, Option("--force", help="Teach a lesson again, or undo rows that are no whole lesson.")
    ] = False,
    erase: Annotated[
        bool, Option("--erase", help="With --undo: wipe the previous version and the cache too.")
    ] = False,
    check: Annotated[
        Path | None, Option(metavar="DATA", help="Refuse a lesson that does harm on these rows.")
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(metavar="POINTS", help="The accuracy that --check lets go: 1 if unset."),
    ] = None,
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
    if erase and not undo:
        raise PerdureError("--erase goes with --undo.")
    if undo and (check or max_drop is not None):
        raise PerdureError("--check guards a lesson, not an undo.")
    if undo:
        with editing(path, device, like=like) as model:
            model.require_settings(**settings)
            before = set(model.classes)
            erasure = model.erase(data, force=force, **reading) if erase else None
            counts = erasure.counts if erasure else model.undo(data, force=force, **reading)
        output.show_undo(counts, sorted(before.difference(model.classes)), erasure)
    else:
        with editing(path, device, settings, like) as model:
            is_first = not model.classes
            report = model.learn(data, force=force, check=check, max_drop=max_drop, **reading)
        output.show_lesson(report, model.description if is_first else None)
    output.show_totals(path, model)


@app.command(rich_help_panel=TEACHING_PANEL)
@with_reading
def predict(
    path: ModelPath,
    data: DataPath,
    min_confidence: Annotated[
        float | None,
        Option(metavar="P", help="Answer 'unknown' below this probability, whatever is stored."),
    ] = None,
    unknown: Annotated[str, Option(metavar="WORD", help="What to answer instead.")] = "unknown",
    top: Annotated[int, Option(metavar="N", help="List the N most probable classes.")] = 1,
    novelty: Annotated[
        bool, Option("--novelty", help="Add how unlike everything taught each row is, 0 to 1.")
    ] = False,
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="Copy the pictures into a folder for each class.")
    ] = None,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Print CSV with a label and a confidence for each row or picture of DATA."""
    # On a terminal the rows themselves show the progress, and a bar would cut through them.
    with using(path, device, bar=not sys.stdout.isatty()) as model:
        answers = model.answers(
            data,
            top=top,
            min_confidence=min_confidence,
            novelty=novelty,
            sort_into=sort_into,
            unknown=unknown,
            **reading,
        )
        answers.write_csv(output.csv_stream(), unknown)


@app.command(rich_help_panel=TEACHING_PANEL)
def info(path: ModelPath, as_json: AsJson = False) -> None:
    """Show a model's classes, lessons and size, and what it retains about the data."""
    with using(path, bar=False) as model:
        facts = model.info() | {"file_bytes": path.expanduser().stat().st_size}
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        output.show_info(facts, model.description)


@app.command(rich_help_panel=TEACHING_PANEL)
@with_reading
def embed(
    data: DataPath,
    out: Annotated[Path, Argument(metavar="OUT.npz", help="The file to write.")],
    like: Like = None,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Save the features of DATA, to learn from or to feed to an exported model."""
    if out.exists() and data.exists() and out.samefile(data):
        raise PerdureError(f"{out} is the data itself. Choose another name for the features.")
    with using(like, device) as model:
        rows, width = model.embed(data, out, **reading)
    output.show(f"Saved {output.counted(rows, 'row')} of {width:,} features in {out}.")


@app.command(rich_help_panel=TEACHING_PANEL)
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


@app.command(rich_help_panel=TEACHING_PANEL, context_settings=_LITERAL_LABELS)
def rename(
    path: ModelPath,
    old: Annotated[str, Argument(metavar="OLD", help="The class.")],
    new: Annotated[str, Argument(metavar="NEW", help="Its new name.")],
    pool: Annotated[bool, Option("--pool", help="If NEW is a class, make the two one.")] = False,
) -> None:
    """Give a class another name."""
    with editing(path) as model:
        model.rename(old, new, pool=pool)
    output.show(f"{old!r} is now {new!r}.")
    output.show_totals(path, model)


@app.command(rich_help_panel=TEACHING_PANEL, context_settings=_LITERAL_LABELS)
def drop(
    path: ModelPath, name: Annotated[str, Argument(metavar="CLASS", help="The class.")]
) -> None:
    """Stop a class from being predicted. It erases nothing; `learn --undo` does."""
    with editing(path) as model:
        model.drop(name)
    output.show(f"{name!r} is no longer predicted. What its examples taught is still in the model.")
    output.show_totals(path, model)


@app.command(rich_help_panel=TEACHING_PANEL)
def revert(path: ModelPath) -> None:
    """Take back the last learn, drop, rename or merge. Reverting again brings it back."""
    with interruptible(path) as commit:
        from perdure.model import Model

        commit()
        model = Model.revert(path)
    output.show("Took back the last change. Reverting again brings it back.")
    output.show_totals(path, model)
