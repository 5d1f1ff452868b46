"""What `perdure info` tells about a model."""

from typing import Any

from perdure.core.history import History
from perdure.core.state import State
from perdure.data.notices import listed


def summary(state: State) -> dict[str, Any]:
    counts, learner = state.counts, state.learner
    return {
        "settings": state.settings.stored() | learner.chosen() | {"seed": state.seed},
        "input": state.description.to_json(),
        "examples": state.examples,
        "classes": {name: counts[name] for name in state.class_names},
        "dropped": {name: counts[name] for name in sorted(state.dropped)},
        "total_lessons": state.history.total,
        "lessons": _listed(state.history),
        "total_subtractions": state.subtractions.total,
        "subtractions": _listed(state.subtractions),
        "state_bytes": state.stored_bytes or learner.state_bytes(),
        "stored_examples": learner.stored_examples(),
        "retains": " ".join(_retained(state)),
    }


def _listed(history: History) -> list[dict[str, Any]]:
    shown = ("name", "examples", "classes", "time")
    return [{key: getattr(lesson, key) for key in shown} for lesson in history.lessons]


def _retained(state: State) -> list[str]:
    said = state.learner.retained()
    if single := [repr(name) for name, count in state.counts.items() if count == 1]:
        said.append(
            f"A class of one example can give that example's features away: {listed(single)}."
        )
    if state.dropped:
        said.append("All that the dropped classes taught.")
    last = "The class names and counts, and the name, time and hash of each lesson and subtraction."
    return [*said, *state.labelling.retained(), last]
