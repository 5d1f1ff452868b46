"""The arguments that name a model and its data, and opening that model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from perdure.cli.interruption import interruptible
from perdure.cli.terminal import progress_bar
from perdure.errors import PerdureError

if TYPE_CHECKING:
    from perdure.model import Model

TEACHING_PANEL = "Teach a classifier"

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="The model file.")]
DATA = Argument(
    metavar="DATA",
    help="Tables (CSV, JSON, Parquet, xlsx ...), folders, pictures, a pattern, or - for input.",
)
DataPath = Annotated[list[Path], DATA]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
Like = Annotated[Path | None, Option(metavar="MODEL", help="Use this model's encoder and columns.")]
_TEACHER = "A language model as teacher"
TeacherUrl = Annotated[
    str | None,
    Option(
        metavar="URL",
        help="An OpenAI-compatible address. Inputs go there, with any PERDURE_TEACHER_KEY.",
        rich_help_panel=_TEACHER,
    ),
]
TeacherModel = Annotated[
    str | None, Option(metavar="NAME", help="Its model's name.", rich_help_panel=_TEACHER)
]
Budget = Annotated[
    int | None,
    Option(metavar="N", help="The most requests, earlier runs included.", rich_help_panel=_TEACHER),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@contextmanager
def editing(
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
def using(
    path: Path | None, device: str = "cpu", bar: bool = True, whole: bool = False
) -> Iterator["Model"]:
    """Yield the model at `path` to ask but not to change, or an untaught one."""
    from perdure.model import Model

    with ExitStack() as stack:
        model = Model.load(path, device, to_predict=not whole) if path else Model(device=device)
        if bar:
            model.progress = stack.enter_context(progress_bar())
        yield model
