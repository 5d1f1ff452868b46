"""What a model remembers about its input, so that later data is read in the same way."""

import json
import re
import unicodedata
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, get_args

from perdure.errors import PerdureError
from perdure.inputs.encoders.identity import EncoderIdentity
from perdure.inputs.limits import MAX_FEATURES, MAX_IMAGE_SIZE
from perdure.inputs.notices import listed

Kind = Literal["images", "text", "numbers"]


@dataclass(frozen=True)
class InputDescription:
    """How rows of data become rows of features.

    Attributes:
        kind: what the examples are.
        n_features: the width of a row of features.
        label, text: the table's columns of those roles, if the data was a table.
        columns: the numeric columns in the order of the features, if they had names.
        encoder: for images and text.
    """

    kind: Kind
    n_features: int
    label: str | None = None
    text: str | None = None
    columns: tuple[str, ...] | None = None
    encoder: EncoderIdentity | None = None

    def __str__(self) -> str:
        if self.encoder is None:
            names = f" ({listed(self.columns)})" if self.columns else ""
            what = f"{self.n_features:,} numeric columns{names}"
        elif self.kind == "images":
            what = f"images through {self.encoder.name} at {self.encoder.image_size} px"
        else:
            column = f" in column {self.text!r}" if self.text else ""
            what = f"text{column} through {self.encoder.name}"
        return what + (f", labelled by column {self.label!r}" if self.label else "")

    def difference(self, other: "InputDescription") -> str | None:
        """Why features described by the two cannot be mixed, or None if they can."""
        if self.kind != other.kind:
            return f"one takes {self.kind} and the other {other.kind}"
        if self.encoder and other.encoder and (why := self.encoder.difference(other.encoder)):
            return why
        if self.n_features != other.n_features:
            return f"one has {self.n_features:,} features and the other {other.n_features:,}"
        pairs = zip(self.columns or (), other.columns or (), strict=False)
        for position, (mine, theirs) in enumerate(pairs, 1):
            if column_key(mine) != column_key(theirs):
                return f"feature {position} is the column {mine!r} in one, {theirs!r} in the other"
        return None

    def to_json(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return dict(json.loads(json.dumps(asdict(self))))

    @classmethod
    def from_json(cls, stored: object) -> "InputDescription":
        """The reverse of `to_json`. It checks every value, since the file may be a stranger's."""
        values = _fields_of(cls, stored)
        if values["encoder"] is not None:
            encoder = values["encoder"] = EncoderIdentity(
                **_fields_of(EncoderIdentity, values["encoder"])
            )
            _require(isinstance(encoder.name, str) and isinstance(encoder.weights, str))
            _require(encoder.revision is None or _is_commit(encoder.revision))
            _require(isinstance(encoder.preprocessing, dict))
            _require(encoder.image_size is None or _counts_to(encoder.image_size, MAX_IMAGE_SIZE))
        _require(
            values["kind"] in get_args(Kind) and _counts_to(values["n_features"], MAX_FEATURES)
        )
        _require((values["kind"] == "numbers") == (values["encoder"] is None))
        _require(all(isinstance(values[role], str | None) for role in ("label", "text")))
        if (columns := values["columns"]) is not None:
            _require(isinstance(columns, list) and len(columns) == values["n_features"])
            _require(all(isinstance(column, str) for column in columns))
            values["columns"] = tuple(columns)
        return cls(**values)


def _require(condition: bool) -> None:
    if not condition:
        raise PerdureError("The stored description of the input is damaged.")


def _is_commit(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{40}", value))


def _counts_to(value: object, limit: int) -> bool:
    return type(value) is int and 1 <= value <= limit


def _fields_of(record: Any, stored: Any) -> dict[str, Any]:
    _require(isinstance(stored, dict) and stored.keys() == {f.name for f in fields(record)})
    return dict(stored)


def column_key(name: str) -> str:
    """What is left of a column's name without its case, spacing and way of composing accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
