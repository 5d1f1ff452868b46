"""The settings for reading data. The commands' flags and the reference are made from these."""

# ruff: noqa: RUF009 (`_flag` gives a field.)

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from inspect import cleandoc
from typing import Any, Final

ColumnNames = str | Sequence[str] | None


def _flag(value: str, help: str, default: Any = None) -> Any:
    """`value` is the word for what follows the flag."""
    return field(default=default, metadata={"value": value, "help": help})


@dataclass(frozen=True)
class ReadOptions:
    """How to read data. Each field is the command-line flag of the same name.

    `label`, `ignore` and the four roles take several columns, and their flags can be repeated.
    """

    label: ColumnNames = _flag("COLUMN", "The column of classes, or each 0/1 column of labels.")
    text: ColumnNames = _flag("COLUMN", "A column of texts.")
    ignore: ColumnNames = _flag("COLUMN", "A column to leave out.", ())
    encoder: str | None = _flag("NAME", "A Hugging Face model, or a folder that holds one.")
    image_size: int | None = _flag("PIXELS", "The side that pictures are resized to.")
    encoding: str | None = _flag("NAME", "Of a file that is not UTF-8, such as cp1252.")
    decimal: str | None = _flag("MARK", "The decimal mark, '.' or ','.")
    sheet: str | None = _flag("NAME", "The sheet of an xlsx file, or the key of a table in JSON.")
    device: str = field(default="cpu", metadata={"help": "Where the encoder runs."})
    image: ColumnNames = _flag("COLUMN", "A column of pictures or their paths.")
    category: ColumnNames = _flag("COLUMN", "A column of categories, even if they are numbers.")
    number: ColumnNames = _flag("COLUMN", "A column of numbers, even if it looks like an id.")
    weight: str | None = _flag("COLUMN", "The column that says how many times each row counts.")
    multi_label: bool = _flag("", "A row has any number of labels. The model remembers it.", False)
    no_header: bool = _flag("", "The first row is an example. The columns are 0, 1, 2 ...", False)
    quotes: str | None = _flag("KIND", "csv if quotes wrap cells, or literal if they are text.")
    image_encoder: str | None = _flag("NAME", "The pictures' encoder, in a table with texts too.")
    prompt: str | None = _flag("TEXT", "Put before every text, for an encoder that needs it.")
    crop: bool = _flag("", "Keep only each picture's middle square.", False)
    bit_depth: int | None = _flag("BITS", "Those used in 16-bit pictures that do not say, as 12.")
    id: str | None = _flag("COLUMN", "The column that tells rows apart. It is never a feature.")
    label_separator: str | None = _flag("MARK", "What stands between a row's labels, or none.")
    spellings: str | None = _flag("KIND", "merge makes one class of Stay and stay; keep, two.")
    skip_empty: bool = _flag("", "Take an empty list of labels as not labelled yet.", False)


ReadOptions.__doc__ = f"{cleandoc(ReadOptions.__doc__ or '')}\n\nAttributes:\n" + "".join(
    f"    {one.name}: {one.metadata['help']}\n" for one in fields(ReadOptions)
)

ROLE_OPTIONS: Final = ("text", "image", "category", "number")
COLUMN_OPTIONS = ("label", *ROLE_OPTIONS, "ignore", "weight", "id")
TEXT_OPTIONS = ("prompt",)
IMAGE_OPTIONS = ("image_encoder", "image_size", "crop", "bit_depth")
