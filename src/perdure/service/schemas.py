"""The bodies of requests and answers. The OpenAPI description is made from them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from perdure.core.state import MAX_SOURCE_CHARACTERS
from perdure.service.limits import MAX_INPUTS, MAX_TOP

Input = str | bytes | dict[str, Any] | list[float | None]
"""A text, a picture, a record, or a row of numbers."""

_Written = str | dict[str, str | int | float | bool | None] | list[float | None]
_Label = str | int | float | bool
_Inputs = Annotated[
    list[_Written],
    Field(
        min_length=1,
        max_length=MAX_INPUTS,
        description="Texts, records, rows of numbers, or pictures in base64 or as data: URLs.",
        examples=[["I lost my card"]],
    ),
]
_Source = Annotated[
    str | None,
    Field(min_length=1, max_length=MAX_SOURCE_CHARACTERS, description="Who or what asks for it."),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Inputs(Body):
    inputs: _Inputs


class PredictRequest(Inputs):
    top: int = Field(0, ge=0, le=MAX_TOP, description="How many classes to list in `ranking`.")
    min_confidence: float | None = Field(
        None, ge=0, le=1, description="The least for an answer, in place of the stored thresholds."
    )
    classes: list[str] | None = Field(None, min_length=1, description="Only these may be answered.")


class LearnRequest(Body):
    inputs: _Inputs
    labels: list[_Label | list[_Label]] = Field(
        max_length=MAX_INPUTS,
        description="One for each input. For a multi-label model, a list for each input.",
        examples=[["lost_card"]],
    )
    force: bool = Field(False, description="Count rows that the model knows once more.")
    source: _Source = None


class UndoRequest(Body):
    inputs: _Inputs
    labels: list[_Label | list[_Label]] | None = Field(
        None, max_length=MAX_INPUTS, description="Without them, rows go whatever their label."
    )
    force: bool = Field(False, description="Also take out rows that were relabelled since.")
    source: _Source = None


class RenameRequest(Body):
    old: str
    new: str
    pool: bool = Field(False, description="If `new` is a class already, make the two one.")


class DropRequest(Body):
    label: str


class RevertRequest(Body):
    version: int = Field(description="The present version, which the last change made.")
    source: _Source = None


class Ranked(BaseModel):
    label: str
    confidence: float


class AnswerReply(BaseModel):
    label: str | list[str] | None = Field(description="Null if unsure, or if it is unusable.")
    confidence: float | list[float] | None = Field(description="A list goes with a list of labels.")
    novelty: float | None = Field(description="From 0 to 1. Null if the learner has none.")
    ranking: list[Ranked]
    version: int | None = Field(default=None, description="Of the model, as `history` lists it.")
    by: Literal["model", "teacher", "record"] = Field(
        default="model", description="Who gave the label. The record has those given earlier."
    )


class Predictions(BaseModel):
    answers: list[AnswerReply]
    notices: list[str]


class ChangeReply(BaseModel):
    """The change is on the disk by the time that this is sent."""

    repeated: bool = Field(description="It had been made before, and was not made again.")
    version: int
    classes: int
    examples: int | float
    new: int = Field(description="A lesson's rows that the model did not know.")
    known: int = Field(description="Those that it knew under the same label.")
    relabelled: int = Field(description="Those that it knew under another.")
    added: list[str] = Field(description="The classes that the lesson created.")
    notices: list[str]


class InputColumn(BaseModel):
    name: str
    kind: Literal["number", "category", "text", "picture"]


class Count(BaseModel):
    name: str
    examples: int | float | None = None


class HeldOutState(BaseModel):
    name: str
    accuracy: list[tuple[int, float]] = Field(description="Examples taught, and the share right.")
    missing: list[str] = Field(description="Its classes that the model lacks.")
    error: str | None


class Summary(BaseModel):
    """What a model takes, and its classes."""

    name: str
    kind: Literal["text", "pictures", "records", "numbers"] | None = None
    columns: list[InputColumn] = []
    multi_label: bool = False
    classes: list[Count] = []
    dropped: list[str] = []
    examples: int | float | None = None


class Minute(BaseModel):
    """Counts and means over one minute in which something happened."""

    time: int = Field(description="Its start, in seconds since 1970.")
    answers: int = 0
    unknown: int = Field(0, description="The answers with no label.")
    teacher: int = Field(0, description="The answers that the teacher gave.")
    agreement: float | None = Field(description="Of all answers with the teacher, as estimated.")
    novelty: float | None
    seconds: float | None = Field(description="That a prediction took.")
    labels: int = 0
    agreed: int = Field(0, description="The labels that the model would have given.")
    implausible: int = Field(0, description="Those that it had ruled out.")


class Check(BaseModel):
    """One version's figures on the held-out rows."""

    time: float
    version: int | None
    examples: int | float
    accuracy: float
    precision: float | None
    coverage: float | None


class Feedback(BaseModel):
    """A source's worst run of labels in the last hour, of classes that the model had."""

    source: str
    labels: int
    agreed: int
    implausible: int


class Timeline(BaseModel):
    minutes: list[Minute]
    checks: list[Check]
    sources: list[Feedback]


class Refused(BaseModel):
    detail: str = Field(description="The cause, in plain words.")
