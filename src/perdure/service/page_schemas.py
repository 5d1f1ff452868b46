"""The bodies of the page's requests and answers."""

from pydantic import BaseModel, Field

from perdure.service.limits import MAX_INPUTS
from perdure.service.schemas import Answer, Body, HeldOutState, Outcome, Summary


class Verdict(Body):
    items: list[str] = Field(min_length=1, max_length=MAX_INPUTS, description="The items' ids.")
    labels: list[str] | None = Field(description="The class that they all have. Null skips them.")
    teach_name: bool = Field(False, description="Teach a new class of text its own name too.")


class TakenBack(Outcome):
    items: list[str]


class Item(Answer):
    """An item of the pool, with the model's guess."""

    id: str
    text: str | None = None
    picture: str | None = Field(default=None, description="Its name.")
    pixels: list[float] | None = None
    cells: list[tuple[str, str]] = Field(default=[])


class Items(BaseModel):
    items: list[Item]


class Group(Items):
    size: int


class Groups(BaseModel):
    groups: list[Group]


class Pixels(BaseModel):
    """Rows of numbers are grey pictures of this size."""

    height: int
    width: int
    brightest: float


class LastStep(BaseModel):
    items: int
    labels: tuple[str, ...] | None


class PoolState(BaseModel):
    name: str
    ready: bool
    encoded: float = Field(description="From 0 to 1.")
    error: str | None = None
    size: int = 0
    labelled: int = 0
    skipped: int = 0
    last: LastStep | None = None


class Overview(Summary):
    """All that the page shows of the model and the pool."""

    read_only: bool = False
    pixels: Pixels | None = None
    recent: list[bool] = Field(
        default=[], description="Whether each of the latest guesses was right."
    )
    pool: PoolState | None = None
    held_out: HeldOutState | None = None
