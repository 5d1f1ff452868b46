"""What a model remembers about its input, so that later data is read in the same way."""

import json
import os
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta

from perdure.data.limits import MAX_FEATURES, MAX_IMAGE_SIZE
from perdure.errors import PerdureError, listed
from perdure.features import Block
from perdure_runtime.cells import column_key

Kind = Literal["images", "text", "numbers", "mixed"]
Role = Literal["number", "category", "either", "text", "image"]
Width = Annotated[int, Meta(ge=1, le=MAX_FEATURES)]

CATEGORY_WIDTH = 32
ENCODED_ROLES = ("text", "image")
TEXT_NAMES = ("text", "sentence", "utterance")
_WIDTHS = {"category": CATEGORY_WIDTH, "either": 1 + CATEGORY_WIDTH}
_ALWAYS_STORED = ("kind", "n_features", "label", "text", "columns", "encoder")
_COLUMNS_SHOWN = 30
_ROLE_WORDS: dict[Role, str] = {
    "number": "numbers",
    "category": "categories",
    "either": "numbers or categories",
    "text": "text",
    "image": "pictures",
}


@dataclass(frozen=True)
class EncoderIdentity:
    """Everything that decides an encoder's output, and where to find the encoder again.

    Attributes:
        name: the full name on the Hugging Face Hub, or a folder's absolute path.
        revision: the commit on the Hub, or None for a folder.
        weights: the SHA-256 of its weights.
        preprocessing: its settings for pictures or for text, as JSON values.
        image_size: the side of the square that it sees, or None for text.
        prompt: what is put before every text. None is the encoder's own, if it has one.
        whole: whether a picture is stretched to the square, and not cropped as published.
        patch_mean: whether a picture's patches are averaged, as they are without a class token.
        bit_depth: the bits in use in 16-bit pictures that declare none.
        windows: whether a long text is read whole, and not cut at the encoder's limit.
        own_colours: whether whole pictures get its processor's unusual treatment of colours.
    """

    name: str
    revision: Annotated[str, Meta(pattern=r"^[0-9a-f]{40}\Z")] | None
    weights: str
    preprocessing: dict[str, Any]
    image_size: Annotated[int, Meta(ge=1, le=MAX_IMAGE_SIZE)] | None
    prompt: str | None = None
    whole: bool = False
    patch_mean: bool = False
    bit_depth: Annotated[int, Meta(ge=8, le=16)] | None = None
    windows: bool = False
    own_colours: bool = False

    @property
    def has_moved(self) -> bool:
        """Whether it names a folder that is no longer there."""
        return os.path.isabs(self.name) and not os.path.isdir(self.name)  # noqa: PTH112, PTH117

    def difference(self, other: "EncoderIdentity") -> str | None:
        """Why the two give different features. A copy under another name gives the same ones."""
        if self.weights != other.weights:
            if self.name == other.name:
                return f"the encoder {self.name} has other weights under the same name"
            return f"the encoders differ ({self.name} and {other.name})"
        if self.image_size != other.image_size:
            return f"the image sizes differ ({self.image_size} and {other.image_size})"
        if self.prompt != other.prompt:
            return f"the prompts differ ({self.prompt!r} and {other.prompt!r})"
        if self.whole != other.whole:
            return "one crops its pictures and the other sees them whole"
        if self.patch_mean != other.patch_mean:
            return "one takes a picture's first patch and the other the mean of its patches"
        if (self.windows, self.own_colours) != (other.windows, other.own_colours):
            what = "cuts long texts" if self.image_size is None else "skips a step for colours"
            return f"one {what}, as models before 0.3 do until `perdure upgrade`"
        # A commit fixes the settings, even where the Hub's cache holds only some of its files.
        same_commit = self.revision is not None and self.revision == other.revision
        if self.preprocessing != other.preprocessing and not same_commit:
            return f"the encoder {other.name} has other preprocessing"
        return None


@dataclass(frozen=True)
class Column:
    """One input, and the features that it becomes.

    Attributes:
        name: "" where the data had no names.
        role: a `number` is one feature, and a `category` a fixed vector for each value. `either`
            is a number and then a category, of which a cell fills one. A `text` and an `image`
            are their encoder's output.
        width: how many features it has in all.
        encoder: for a text or an image.
    """

    name: str
    role: Role
    width: Width = 1
    encoder: EncoderIdentity | None = None

    @classmethod
    def new(cls, name: str, role: Role) -> Self:
        """A first lesson's column. A text or a picture has yet to be given its encoder."""
        return cls(name, role, _WIDTHS.get(role, 1))

    @property
    def blocks(self) -> tuple[Block, ...]:
        if self.role == "either":
            return Block("numbers", 1, self.name), Block("category", self.width - 1, self.name)
        if self.role == "number":
            return (Block("numbers", 1, self.name),)
        return (Block("embedding" if self.encoder else "category", self.width, self.name),)

    def _is_sound(self) -> bool:
        if self.role in ("text", "image"):
            return self.encoder is not None
        bits = self.width - (self.role != "category")
        return not self.encoder and bits % 8 == 0 and (bits == 0) == (self.role == "number")


@dataclass(frozen=True)
class InputDescription:
    """How rows of data become rows of features. It is stored, so no default may ever change.

    Attributes:
        kind: what the examples are: one text, one picture, numbers alone, or any other mix.
        n_features: the width of a row of features.
        label: the table's column of labels, if the data was a table with one.
        text, image: the column that holds the one text or picture, if the data was a table.
        columns: the columns of `numbers` in the order of the features, if they had names.
        encoder: for `images` and `text`.
        mixed: the columns of a `mixed` input, in the order of the features.
        gaps: whether a model of `numbers` takes empty cells. A `mixed` one always does.
        multi_label: whether a row has any number of labels.
        weight: the column that says how many times each row counts.
        no_header: whether its files start with an example, so that their columns are numbered.
        left_out: the columns that the first lesson did not use, and that need no more mention.
        id: the column that tells rows apart which are otherwise alike. It is never a feature.
        verbatim: whether a row is known by its numbers' last digits and its text's line endings
            too. The hashes in the models of earlier releases were made so.
    """

    kind: Kind
    n_features: Width
    label: str | None = None
    text: str | None = None
    columns: tuple[str, ...] | None = None
    encoder: EncoderIdentity | None = None
    image: str | None = None
    mixed: tuple[Column, ...] = ()
    gaps: bool = False
    multi_label: bool = False
    weight: str | None = None
    no_header: bool = False
    left_out: tuple[str, ...] = ()
    id: str | None = None
    verbatim: bool = False

    @classmethod
    def of(cls, inputs: tuple[Column, ...]) -> Self:
        """The simplest description with these `inputs`."""
        width, first = sum(column.width for column in inputs), inputs[0]
        if all(column.role == "number" for column in inputs):
            return cls("numbers", width, columns=tuple(one.name for one in inputs), gaps=True)
        if len(inputs) > 1 or first.role not in ENCODED_ROLES:
            return cls("mixed", width, mixed=inputs)
        if first.role == "text":
            return cls("text", width, text=first.name or None, encoder=first.encoder)
        return cls("images", width, image=first.name or None, encoder=first.encoder)

    def with_inputs(self, inputs: tuple[Column, ...]) -> Self:
        """The same, with names where it had none and with the encoders' present places."""
        if inputs == self.inputs:
            return self
        new = self.of(inputs)
        changed = ("n_features", "text", "image", "columns", "encoder", "mixed")
        return replace(self, **{name: getattr(new, name) for name in changed})

    @cached_property
    def inputs(self) -> tuple[Column, ...]:
        """The inputs in the order of the features, for every kind."""
        if self.kind == "numbers":
            return tuple(Column(name, "number") for name in self.columns or [""] * self.n_features)
        if self.kind == "text":
            return (Column(self.text or "", "text", self.n_features, self.encoder),)
        if self.kind == "images":
            return (Column(self.image or "", "image", self.n_features, self.encoder),)
        return self.mixed

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The parts of a row of features. There are none in a plain array of finite numbers."""
        if self.kind == "numbers" and not self.gaps:
            return ()
        return tuple(block for column in self.inputs for block in column.blocks)

    @cached_property
    def is_number(self) -> np.ndarray:
        """bool [features]: those that are a cell's number, and no part of a vector."""
        blocks = [block for column in self.inputs for block in column.blocks]
        return np.repeat([one.kind == "numbers" for one in blocks], [one.width for one in blocks])

    @cached_property
    def main_text(self) -> Column | None:
        """The text column that stands for a whole row where texts are given alone."""
        texts = [column for column in self.inputs if column.role == "text"]
        texts = [column for column in texts if column_key(column.name) in TEXT_NAMES] or texts
        return texts[0] if len(texts) == 1 else None

    @property
    def takes_gaps(self) -> bool:
        return self.gaps or bool(self.mixed)

    @property
    def encoders(self) -> dict[Role, EncoderIdentity]:
        """The encoder of its texts, and that of its pictures."""
        return {column.role: column.encoder for column in self.inputs if column.encoder}

    @cached_property
    def identifies_rows(self) -> bool:
        """Whether equal rows are the same row. Two customers may have the same numbers."""
        return self.id is not None or any(one.role in ENCODED_ROLES for one in self.inputs)

    def __str__(self) -> str:
        if self.kind == "numbers":
            names = f" ({listed(self.columns)})" if self.columns else ""
            what = f"{self.n_features:,} numeric columns{names}"
        elif self.encoder:
            name = self.text or self.image
            column = f" in column {name!r}" if name else ""
            what = f"{self.kind}{column}{_through(self.encoder)}"
        else:
            what = "; ".join(
                f"{words} ({listed(named, shown=_COLUMNS_SHOWN)})"
                + _through(self.encoders.get(role))
                for role, words in _ROLE_WORDS.items()
                if (named := [column.name for column in self.mixed if column.role == role])
            )
        parts = [
            what,
            self.label and f"labelled by column {self.label!r}",
            self.multi_label and "with any number of labels in a row",
            self.weight and f"weighted by column {self.weight!r}",
            self.id and f"identified by column {self.id!r}",
        ]
        return ", ".join(part for part in parts if part)

    def difference(self, other: "InputDescription") -> str | None:
        """Why features described by the two cannot be mixed, or None if they can."""
        if self.multi_label != other.multi_label:
            return "only one takes several labels in a row"
        if self.kind != other.kind:
            return f"one takes {self.holds} and the other {other.holds}"
        pairs = list(zip(self.inputs, other.inputs, strict=False))
        for position, (mine, theirs) in enumerate(pairs, 1):
            # A lone text or picture may have any name, and arrays have none.
            named = mine.name and theirs.name and not self.encoder
            if named and column_key(mine.name) != column_key(theirs.name):
                part = "input" if self.mixed else "feature"
                names = f"{mine.name!r} in one, {theirs.name!r} in the other"
                return f"{part} {position} is the column {names}"
            if mine.role != theirs.role:
                roles = f"{_ROLE_WORDS[mine.role]} in one, {_ROLE_WORDS[theirs.role]} in the other"
                return f"the column {mine.name!r} holds {roles}"
            if mine.encoder and theirs.encoder and (why := mine.encoder.difference(theirs.encoder)):
                return why
        if self.n_features != other.n_features or any(a.width != b.width for a, b in pairs):
            return f"one has {self.n_features:,} features and the other {other.n_features:,}"
        return None

    @property
    def holds(self) -> str:
        """The kind, as a message names it."""
        return "a table of mixed columns" if self.kind == "mixed" else self.kind

    def to_json(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        stored = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name in _ALWAYS_STORED or getattr(self, field.name) != field.default
        }
        return dict(json.loads(json.dumps(stored, default=asdict)))

    @classmethod
    def from_json(cls, stored: object) -> Self:
        """The reverse of `to_json`. It checks every value, since the file may be a stranger's."""
        damaged = "The stored description of the input is damaged"
        try:
            read = msgspec.convert(stored, cls)
        except msgspec.ValidationError as error:
            raise PerdureError(f"{damaged} ({error}).") from error
        names = {field.name for field in fields(cls)}
        if not (isinstance(stored, dict) and stored.keys() <= names and read._is_sound()):
            raise PerdureError(f"{damaged}.")
        return read

    def _is_sound(self) -> bool:
        encoders = self.encoders
        return (
            (self.kind in ("text", "images")) == (self.encoder is not None)
            and (self.kind == "mixed") == bool(self.mixed)
            and (self.columns is None or len(self.columns) == self.n_features)
            and sum(column.width for column in self.inputs) == self.n_features
            and all(c._is_sound() and c.encoder == encoders.get(c.role) for c in self.inputs)
        )


def _through(encoder: EncoderIdentity | None) -> str:
    if encoder is None:
        return ""
    if encoder.image_size:
        return f" through {encoder.name} at {encoder.image_size} px"
    return f" through {encoder.name}" + ("" if encoder.windows else " (long texts cut)")
