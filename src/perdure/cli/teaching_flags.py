"""The groups of flags that the teaching commands share, each declared once."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Annotated, Any

from typer import Option

from perdure.data.options import ColumnNames, ReadOptions

Command = Callable[..., None]

_READ_AS: dict[Any, Any] = {ColumnNames: list[str]}


def _flags(
    argument: str, panel: str, flags: Mapping[str, tuple[Any, str, str]]
) -> Callable[[Command], Command]:
    """A decorator that adds `flags` to a command, and passes the given ones as `argument`.

    Each flag has a type, a word for its value, and its help.
    """
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind,
                Option(
                    f"--{name.replace('_', '-')}", metavar=word, help=text, rich_help_panel=panel
                ),
            ],
        )
        for name, (kind, word, text) in flags.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            given = {name: value for name in flags if (value := values.pop(name)) is not None}
            command(**values, **{argument: given})

        own = [
            one for one in inspect.signature(command).parameters.values() if one.name != argument
        ]
        run.__dict__["__signature__"] = inspect.Signature([*own, *added])
        run.__annotations__ = {one.name: one.annotation for one in (*own, *added)}
        return run

    return decorate


NEW_MODEL = "Setting up a new model"

with_reading = _flags(
    "reading",
    "Reading the data",
    {
        one.name: (_READ_AS.get(one.type, one.type), one.metadata["value"], one.metadata["help"])
        for one in fields(ReadOptions)
        if "value" in one.metadata
    },
)
with_settings = _flags(
    "settings",
    NEW_MODEL,
    {
        "head": (str, "NAME", "exact (the default), ncm, or a network such as mhc:0.1+lwn."),
        "method": (str, "NAME", "For a network: naive (the default), er, gem or ewc."),
        "width": (int, "N", "The random units of exact."),
        "scaling": (str, "KIND", "auto (the default), rows, columns or none."),
        "hidden": (int, "N", "A network's width."),
        "lr": (float, "X", "A network's learning rate."),
        "batch_size": (int, "N", "A network's rows per step."),
        "epochs": (int, "N", "A network's passes over each lesson."),
        "seed": (int, "N", "Seeds the random layer or the network."),
    },
)
