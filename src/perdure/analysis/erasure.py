"""What is left of rows that were undone, and how to be rid of it."""

from dataclasses import dataclass

from perdure.core.state import State


@dataclass(frozen=True)
class Erasure:
    """The outcome of `Model.erase`.

    Attributes:
        counts: the examples of each label that were subtracted. It is empty if an earlier undo
            had subtracted them already.
        cached: the entries that were wiped from the feature cache.
        remains: sentences on what is still there.
    """

    counts: dict[str, float]
    cached: int
    remains: list[str]


def remains(state: State) -> list[str]:
    said = [
        "In the model: rounding errors in its sums, and the subtraction's file name, time, counts "
        "and hash."
    ]
    if len(state.description.encoders) < len(state.description.inputs or [None]):
        said.append("Any column scales that its first lesson set, if the rows were part of that.")
    if state.calibration.rows:
        said.append("Its calibration, which was fitted while it held the rows.")
    return [
        *said,
        *state.labelling.retained(),
        "Outside it: the data itself; any copy, backup, export, bundle or merge of the model; "
        "saved features; the caches of other users and machines; and what the disk keeps of "
        "deleted files.",
    ]
