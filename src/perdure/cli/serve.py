"""`perdure serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from perdure.cli.opening import TEACHING_PANEL, Budget, Device, TeacherModel, TeacherUrl
from perdure.cli.teaching_flags import NEW_MODEL, with_reading, with_settings
from perdure.cli.terminal import say

app = typer.Typer()

Port = Annotated[int, Option(min=0, max=65_535, metavar="P", help="0 takes any free port.")]
_REACH = "Who can reach it"


@app.command(rich_help_panel=TEACHING_PANEL)
@with_settings
@with_reading
def serve(
    paths: Annotated[
        list[Path],
        Argument(metavar="MODEL...", help="Model files or bundles. Each is under /models/NAME/."),
    ],
    pool: Annotated[
        Path | None, Option(metavar="DATA", help="Unlabelled texts, rows or pictures to label.")
    ] = None,
    check: Annotated[
        Path | None, Option(metavar="DATA", help="Held-out data to measure and calibrate on.")
    ] = None,
    label_studio: Annotated[
        str | None, Option(metavar="URL", help="Be the ML backend of this Label Studio.")
    ] = None,
    read_only: Annotated[bool, Option("--read-only", help="Refuse every change.")] = False,
    closed: Annotated[bool, Option("--closed", help="Refuse a label that is no class.")] = False,
    learning: Annotated[
        int, Option(min=1, metavar="N", help="Of several models, how many keep their sums loaded.")
    ] = 2,
    teacher: TeacherUrl = None,
    teacher_model: TeacherModel = None,
    budget: Budget = None,
    agreement: Annotated[
        float, Option(metavar="P", help="The share of answers that are to be the teacher's own.")
    ] = 0.96,
    teacher_timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long an answer waits for the teacher.")
    ] = 10,
    host: Annotated[
        str, Option(metavar="H", help="Any other address needs a token.")
    ] = "127.0.0.1",
    port: Port = 8000,
    token: Annotated[
        str | None,
        Option(envvar="PERDURE_TOKEN", help="What clients must send.", rich_help_panel=_REACH),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name by which it is reached.", rich_help_panel=_REACH),
    ] = None,
    new: Annotated[
        bool,
        Option("--new", help="Start untaught if there is no MODEL.", rich_help_panel=NEW_MODEL),
    ] = False,
    device: Device = "auto",
    *,
    reading: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Answer and learn over HTTP, with a page to teach MODEL from."""
    from perdure import service
    from perdure.model import Model

    existing = [path for path in paths if path.expanduser().exists()]
    for path in existing if settings else ():
        Model.load(path, to_predict=True).require_settings(**settings)
    service.serve(
        paths,
        host=host,
        port=port,
        token=token,
        allow_hosts=allow_host or (),
        on_ready=announce,
        pool=pool,
        check=check,
        label_studio=label_studio,
        new=Model(device=device, **settings)
        if (new or pool or label_studio) and existing != paths
        else None,
        read_only=read_only,
        closed=closed,
        learning=learning,
        teacher=teacher,
        teacher_model=teacher_model,
        budget=budget,
        agreement=agreement,
        teacher_timeout=teacher_timeout,
        device=device,
        **reading,
    )


def announce(address: str) -> None:
    print(address, flush=True)
    say("Open that address to teach and try the model. Ctrl-C stops the service.")
