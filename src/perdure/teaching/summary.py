"""What `perdure info` tells about a model."""

from dataclasses import asdict
from typing import Any

from perdure.inputs.description import InputDescription
from perdure.inputs.notices import listed
from perdure.teaching.knowledge import Knowledge


def summary(knowledge: Knowledge, description: InputDescription) -> dict[str, Any]:
    counts, state = knowledge.counts, knowledge.learner.state()
    settings = asdict(knowledge.settings) | {"scaling": knowledge.learner.scaling.chosen}
    unused = ["width"] * (knowledge.settings.head != "exact")
    if knowledge.settings.is_closed_form:
        unused += ["method", "hidden", "lr", "batch_size", "epochs"]
    stored = state["method.y"].numel() if "method.y" in state else 0
    return {
        "settings": {name: value for name, value in settings.items() if name not in unused},
        "input": description.to_json(),
        "examples": sum(counts.values()),
        "classes": {name: counts[name] for name in knowledge.class_names},
        "dropped": {name: counts[name] for name in sorted(knowledge.dropped)},
        "total_lessons": knowledge.history.total,
        "lessons": [
            {key: getattr(lesson, key) for key in ("name", "examples", "classes", "time")}
            for lesson in knowledge.history.lessons
        ],
        "state_bytes": sum(tensor.nbytes for tensor in state.values()),
        "stored_examples": stored,
        "retains": " ".join(_retained(knowledge, stored)),
    }


def _retained(knowledge: Knowledge, stored: int) -> list[str]:
    head = knowledge.settings.head
    if stored:
        said = [f"The network's weights, and the features and labels of {stored:,} examples."]
    elif not knowledge.settings.is_closed_form:
        said = ["No example, only the network's weights."]
    else:
        products = ", and the sum of products of features over all" * (head == "exact")
        said = [f"No example, only the sum of each class's features{products}."]
        said.append("Sums are not anonymous: those over few examples can give their features away.")
        if single := [repr(name) for name, count in knowledge.counts.items() if count == 1]:
            said.append(f"A class of one example holds that example's features: {listed(single)}.")
    if knowledge.learner.scaling.chosen == "columns":
        said.append("Each column's median and spread in the first lesson.")
    if knowledge.dropped:
        said.append("All that the dropped classes taught.")
    return [*said, "The class names and counts, and each lesson's name, time and hash."]
