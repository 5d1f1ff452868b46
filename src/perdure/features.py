"""How a row of features divides into the parts that the inputs make and the learners read."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Block:
    """A run of consecutive features that come from one column, or from one encoder.

    Attributes:
        kind: `numbers` are measurements as they were given, and NaN for an empty cell. A
            `category` is a fixed random vector of unit length for each value, the empty one
            included. An `embedding` is an encoder's output, and all zero for an empty cell.
        width: how many features it has.
        name: the column's name, where it has one.
    """

    kind: Literal["numbers", "category", "embedding"]
    width: int
    name: str = ""
