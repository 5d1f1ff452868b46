"""What `perdure info` tells about a model."""

from typing import Any

from perdure.inputs.notices import listed
from perdure.teaching.history import History
from perdure.teaching.knowledge import Knowledge


def summary(knowledge: Knowledge) -> dict[str, Any]:
    counts, learner = knowledge.counts, knowledge.learner
    return {
        "settings": knowledge.settings.stored() | learner.chosen() | {"seed": knowledge.seed},
        "input": knowledge.description.to_json(),
        "examples": knowledge.examples,
        "classes": {name: counts[name] for name in knowledge.class_names},
        "dropped": {name: counts[name] for name in sorted(knowledge.dropped)},
        "total_lessons": knowledge.history.total,
        "lessons": _listed(knowledge.history),
        "total_subtractions": knowledge.subtractions.total,
        "subtractions": _listed(knowledge.subtractions),
        "state_bytes": knowledge.stored_bytes or learner.state_bytes(),
        "stored_examples": learner.stored_examples(),
        "retains": " ".join(_retained(knowledge)),
    }


def _listed(history: History) -> list[dict[str, Any]]:
    shown = ("name", "examples", "classes", "time")
    return [{key: getattr(lesson, key) for key in shown} for lesson in history.lessons]


def _retained(knowledge: Knowledge) -> list[str]:
    said = knowledge.learner.retained()
    if single := [repr(name) for name, count in knowledge.counts.items() if count == 1]:
        said.append(
            f"A class of one example can give that example's features away: {listed(single)}."
        )
    if knowledge.dropped:
        said.append("All that the dropped classes taught.")
    last = "The class names and counts, and the name, time and hash of each lesson and subtraction."
    return [*said, *knowledge.labelling.retained(), last]
