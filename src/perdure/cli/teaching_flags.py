"""The groups of flags that the teaching commands share, each declared once."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from typer import Option

Command = Callable[..., None]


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
        "label": (list[str], "COLUMN", "The column of classes, or each 0/1 column of labels."),
        "text": (list[str], "COLUMN", "A column of texts. It can be repeated, like the next four."),
        "image": (list[str], "COLUMN", "A column of pictures' paths."),
        "category": (list[str], "COLUMN", "A column of categories, even if they are numbers."),
        "number": (list[str], "COLUMN", "A column of numbers, even if it looks like an id."),
        "ignore": (list[str], "COLUMN", "A column to leave out."),
        "multi_label": (bool, "", "A row has any number of labels. The model remembers it."),
        "weight": (str, "COLUMN", "The column that says how many times each row counts."),
        "id": (str, "COLUMN", "The column that tells rows apart. The model remembers it."),
        "no_header": (bool, "", "The first row is an example. The columns are then 0, 1, 2 ..."),
        "encoding": (str, "NAME", "Of a file that is not UTF-8, such as cp1252."),
        "decimal": (str, "MARK", "The decimal mark, '.' or ','."),
        "quotes": (str, "KIND", "csv if quotes wrap cells, or literal if they are part of them."),
        "sheet": (str, "NAME", "The sheet of an xlsx file."),
        "encoder": (str, "NAME", "A Hugging Face model, or a folder that holds one."),
        "image_encoder": (str, "NAME", "The same for the pictures of a table that has texts too."),
        "prompt": (str, "TEXT", "Put before every text, for an encoder that needs it: 'query: '."),
        "image_size": (int, "PIXELS", "The side that pictures are resized to."),
        "crop": (bool, "", "Keep only each picture's middle square, as the encoder was published."),
        "bit_depth": (int, "BITS", "Those used in 16-bit pictures that do not say, such as 12."),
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
