"""The record in a model file, as docs/reference/model-files.md lays it out.

A field that a file lacks is read with its default, so no default here may ever change, and a new
field needs one that means what files meant without it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

DIGEST_CHARACTERS = 32
MAX_SEED = 2**32 - 1

Label = str | int | float | bool
Count = Annotated[int, Meta(ge=0)] | Annotated[float, Meta(ge=0, le=1e300)]
Digests = Annotated[str, Meta(pattern=r"\A[0-9a-f ]*\Z")]


@dataclass(frozen=True)
class Lesson:
    """What is remembered of one lesson, or of one subtraction.

    Attributes:
        name: the file's or folder's name.
        examples, classes: how many of each it held.
        time: when it was taught, in ISO 8601.
        digest: a hash of its labelled rows that does not depend on their order.
        renamed: the present name of each label that has been renamed since.
    """

    name: str
    examples: Count
    classes: int
    time: str
    digest: str
    renamed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """All that a model file holds beside its learner's tensors.

    `settings` is the learner's own `stored()` and the `seed`; `input`, `calibration` and
    `labelling` are checked by their own schemas.
    """

    settings: dict[str, Any]
    input: dict[str, Any]
    labels: tuple[Label, ...]
    counts: tuple[Count, ...]
    examples: Count
    dropped: tuple[str, ...] = ()
    lessons: tuple[Lesson, ...] = ()
    total_lessons: Annotated[int, Meta(ge=0)] = 0
    older_lessons: Digests = ""
    subtractions: tuple[Lesson, ...] = ()
    total_subtractions: Annotated[int, Meta(ge=0)] = 0
    older_subtractions: Digests = ""
    calibration: dict[str, Any] = field(default_factory=dict)
    labelling: dict[str, Any] = field(default_factory=dict)

    def to_text(self) -> str:
        # A file's name can hold bytes that are not UTF-8, which only `json` can write.
        return json.dumps(self, default=vars)


def read_record(text: str, version: int, tensors: Mapping[str, np.ndarray]) -> ModelRecord:
    """The record of a file of any version, in today's form."""
    stored = json.loads(text)
    if version == 1:  # It kept the counts in the learner alone.
        counts = tensors["counts"].tolist()
        stored |= {"counts": counts, "examples": sum(counts)}
    return msgspec.convert(stored, ModelRecord)
