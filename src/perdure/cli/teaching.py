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
    DATA,
    TEACHING_PANEL,
    AsJson,
    Budget,
    DataPath,
    Device,
    Like,
    ModelPath,
    TeacherModel,
    TeacherUrl,
    editing,
    using,
)
from perdure.cli.teaching_flags import NEW_MODEL, with_reading, with_settings
from perdure.errors import PerdureError

app = typer.Typer()

Source = Annotated[
    str | None,
    Option(metavar="NAME", help="Who or what asks for this change."),
]
_LITERAL_LABELS = {"ignore_unknown_options": True}  # So that a class may be called -1.


@app.command(rich_help_panel=TEACHING_PANEL)
@with_settings
@with_reading
def learn(
    path: ModelPath,
    data: Annotated[list[Path] | None, DATA] = None,
    classes: Annotated[
        Path | None,
        Option(metavar="FILE", help="A table of classes: label, and if you like description."),
    ] = None,
    pool: Annotated[
        Path | None,
        Option(metavar="DATA", help="Learn from unlabelled texts or pictures."),
    ] = None,
    names: Annotated[
        bool | None,
        Option("--names/--no-names", help="Whether the classes' names count. It is remembered."),
    ] = None,
    source: Source = None,
    undo: Annotated[bool, Option("--undo", help="Take the rows of DATA out of the model.")] = False,
    force: Annotated[
        bool, Option("--force", help="Count known rows again, or undo rows whatever their label.")
    ] = False,
    erase: Annotated[
        bool, Option("--erase", help="With --undo: wipe earlier versions and the cache too.")
    ] = False,
    check: Annotated[
        Path | None, Option(metavar="DATA", help="Refuse a lesson that does harm on these rows.")
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(metavar="POINTS", help="The accuracy that --check lets go: 1 if unset."),
    ] = None,
    teacher: TeacherUrl = None,
    teacher_model: TeacherModel = None,
    budget: Budget = None,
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
    if undo and teacher:
        raise PerdureError("--teacher goes with a lesson, not with --undo.")
    if undo:
        if data is None or check or classes or pool or max_drop is not None or names is not None:
            raise PerdureError("--undo needs DATA. --check, --classes and --pool go with a lesson.")
        with editing(path, device, like=like) as model:
            model.require_settings(**settings)
            before = set(model.classes)
            reading.update(force=force, source=source)
            erasure = model.erase(data, **reading) if erase else None
            counts = erasure.counts if erasure else model.undo(data, **reading)
        output.show_undo(counts, sorted(before.difference(model.classes)), erasure)
    else:
        from perdure.teacher.client import replies_beside

        with editing(path, device, settings, like) as model:
            is_first = not model.classes
            report = model.learn(
                data,
                classes=classes,
                pool=pool,
                names=names,
                source=source,
                force=force,
                check=check,
                max_drop=max_drop,
                teacher=teacher,
                teacher_model=teacher_model,
                budget=budget,
                replies=replies_beside(path),
                **reading,
            )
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
@with_reading
def labels(
    path: ModelPath,
    data: DataPath,
    source: Annotated[
        str | None, Option(metavar="NAME", help="Only the rows that this source labelled.")
    ] = None,
    since: Annotated[str | None, Option(metavar="TIME", help="Only those from then on.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Only those up to then.")] = None,
    *,
    reading: dict[str, Any],
) -> None:
    """Print CSV with what each row of DATA was taught as, when and by whom."""
    with using(path, bar=not sys.stdout.isatty()) as model:
        rows = model.labels(data, source=source, since=since, until=until, **reading)
        rows.write_csv(output.csv_stream())


@app.command(rich_help_panel=TEACHING_PANEL)
def info(path: ModelPath, as_json: AsJson = False) -> None:
    """Show a model's classes, lessons and size, and what it retains about the data."""
    with using(path, bar=False) as model:
        files = [path.expanduser()] if path.expanduser().is_file() else path.expanduser().rglob("*")
        facts = model.info() | {"file_bytes": sum(x.stat().st_size for x in files if x.is_file())}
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
    if out.exists() and any(one.exists() and out.samefile(one) for one in data):
        raise PerdureError(f"{out} is the data itself. Choose another name for the features.")
    with using(like, device) as model:
        rows, width = model.embed(data, out, **reading)
    output.show(f"Saved {output.counted(rows, 'row')} of {width:,} features in {out}.")


@app.command(rich_help_panel=TEACHING_PANEL)
def merge(
    out: Annotated[Path, Argument(metavar="OUT", help="A new file, or one of the models.")],
    paths: Annotated[list[Path], Argument(metavar="MODEL MODEL...", help="The models to add up.")],
    force: Annotated[bool, Option("--force", help="Let shared rows count double.")] = False,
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
def history(path: ModelPath, as_json: AsJson = False) -> None:
    """List the versions of MODEL that `revert` can go to, and the changes that made them."""
    from perdure.store import stored

    versions = [
        {"version": x.number, "time": x.time, "source": x.source, "changes": [*map(str, x.changes)]}
        for x in stored.history(path.expanduser())
    ]
    if as_json:
        print(json.dumps(versions, indent=2))
    else:
        output.show_history(versions)


@app.command(rich_help_panel=TEACHING_PANEL)
def revert(
    path: ModelPath,
    to: Annotated[
        str | None,
        Option(metavar="VERSION|TIME", help="Go back to this version, or to the one of that time."),
    ] = None,
    source: Source = None,
) -> None:
    """Take back the last change, or go to an earlier version. Reverting again takes that back."""
    with interruptible(path) as commit:
        from perdure.model import Model
        from perdure.store import stored

        commit()
        reverted = stored.revert(path.expanduser(), to, source)
    output.show_revert(reverted)
    output.show_totals(path, Model.around(reverted.stored.state))
