"""The diagnostics as presets run them, reduced to what a result folder keeps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from perdure.bench.data.dataset import Dataset
from perdure.bench.diagnostics import BATCH_SIZE, activation_drift, switch_trace
from perdure.bench.running.jobs import ALGORITHM_VERSION
from perdure.formats.results import Trace, key_of

HEAT_MAP_COLUMNS = 100
PAPERS_HIDDEN = 100


def trace_of(
    kind: str,
    entry: dict[str, Any],
    first: Dataset,
    second: Dataset,
    seeds: int,
    examples: int | None,
    earlier: Sequence[Trace],
) -> Trace:
    """Run a `switch` or `drift` diagnostic on `examples` rows per set, unless `earlier` has it."""
    head, hidden = entry["head"], entry.get("hidden", PAPERS_HIDDEN)
    data = (first.fingerprint, second.fingerprint)
    key = key_of([kind, head, hidden, data, seeds, examples, ALGORITHM_VERSION])
    published = entry.get("published", {})
    for trace in earlier:
        if trace.key == key:
            return replace(trace, published=published)
    common: dict[str, Any] = {"seeds": seeds, "hidden": hidden}
    if kind == "switch":
        common |= {"steps": examples // BATCH_SIZE} if examples else {}
        found = switch_trace(head, first, second, **common)
        # In thousandths, so that tables can show it to as many decimals as the loss.
        series = {"loss": found.loss, "gradient_e3": found.gradient * 1000}
        by_seed = {name: values.mean(1) for name, values in series.items()}
        curves = {name: values.mean(0) for name, values in series.items()}
    else:
        common |= {"first_examples": examples, "examples": examples} if examples else {}
        drift = activation_drift(head, first, second, **common)
        by_seed = {"diff_act": drift.diff_act, "diff_act_per_unit": drift.diff_act / hidden}
        every = -(-drift.by_unit.shape[1] // HEAT_MAP_COLUMNS)
        updates = np.arange(every, drift.by_unit.shape[1] + 1, every)
        curves = {"updates": updates, "first_seed": drift.by_unit[0, updates - 1].T}
    name = head if hidden == PAPERS_HIDDEN else f"{head}, width {hidden}"
    return Trace(name, _as_lists(by_seed), _as_lists(curves), published, key)


def _as_lists(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: array.astype(float).round(4).tolist() for name, array in arrays.items()}
