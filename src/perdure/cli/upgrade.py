"""The command that moves a model to another encoder."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from perdure.cli.interruption import interruptible
from perdure.cli.opening import TEACHING_PANEL, DataPath, Device, ModelPath, editing, using
from perdure.cli.teaching_flags import with_reading
from perdure.cli.teaching_output import counted, show, with_counts

if TYPE_CHECKING:
    from perdure.upgrade import UpgradeReport

app = typer.Typer()


@app.command(rich_help_panel=TEACHING_PANEL)
@with_reading
def upgrade(
    path: ModelPath,
    data: DataPath,
    check: Annotated[
        Path | None, Option(metavar="DATA", help="Refuse to do harm on these labelled rows.")
    ] = None,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", help="The accuracy that --check may lose (1).")
    ] = None,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
) -> None:
    """Move MODEL to another --encoder, or to today's defaults. DATA is any dump of inputs."""
    from perdure.core.changes import Replace

    # Encoding is slow, so it is done without the lock, and a service keeps learning meanwhile.
    with interruptible(path), using(path, device, whole=True) as trial:
        before = trial.state
        report = trial.upgrade(data, check=check, max_drop=max_drop, **reading)
    with editing(path, device) as model:
        if before and model.state and trial.state and model.state.history == before.history:
            model.apply(Replace(trial.state))
        else:  # The features are in the cache by now.
            report = model.upgrade(data, check=check, max_drop=max_drop, **reading)
    _show(report)
    show(f"{path} now reads {model.description}. `perdure revert` takes that back.")


def _show(report: "UpgradeReport") -> None:
    taught = counted(report.recovered + report.missing, "taught example")
    recorded = f", and put {report.recorded:,} on the record" * bool(report.recorded)
    show(f"Recovered {report.recovered:,} of {taught}{recorded}.")
    if not report.rebuilt:
        show("The sums were kept, and still hold the others.")
    elif report.missing:
        show(f"In place of the others, the old model labelled {counted(report.stand_ins, 'row')}.")
    if report.thin:
        show(f"The data hardly covers {with_counts(report.thin)}. Teach more examples of those.")
    if report.agreement is not None:
        show(f"The old and the new model agree on {report.agreement:.1%} of the data.")
    if report.check:
        show(f"The check passed. {report.check}")
    if report.recalibrated:
        show("The calibration was renewed on those rows.")
