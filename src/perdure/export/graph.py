"""An ONNX graph from features to probabilities, checked against the model."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from perdure.core.state import State
from perdure.errors import PerdureError, PerdureWarning, import_extra
from perdure.learners.base import Formula
from perdure.storage import require_replaceable, write_atomically
from perdure_runtime.features import Graph

TOLERANCE = 1e-3
"""How far an exported probability or novelty may lie from the model's."""

_CHANGED_SHARE = 0.005
_VALUES_AT_ONCE = 1 << 20


def export_onnx(path: Path, state: State) -> None:
    """Write a graph from `features` [rows, features] to `probabilities` [rows, classes]."""
    import onnx

    require_replaceable(path, "an ONNX file", _is_onnx)
    needs_digits = _float32_changes_answers(state)
    if needs_digits:
        warnings.warn(
            f"{path.name} takes float64 features, since float32 has too few digits for a column "
            "whose values are large beside their spread, such as epoch seconds.",
            PerdureWarning,
            stacklevel=2,
        )
    model = readout(state, np.float64 if needs_digits else np.float32, with_novelty=False)
    facts = {"classes": state.classes, "input": state.description.to_json()}
    onnx.helper.set_model_props(model, {key: json.dumps(fact) for key, fact in facts.items()})
    write_atomically(path, model.SerializeToString())


def readout(state: State, takes: type[np.floating[Any]], with_novelty: bool) -> Any:
    """The `onnx.ModelProto` from `features` of the type `takes` to float32 `probabilities`.

    If asked, and if the learner can tell, it gives `novelty` too.
    """
    formula = state.learner.formula()
    model = (
        _from_formula(state, formula, with_novelty)
        if formula
        else _from_module(state, with_novelty)
    )
    # An encoder's features have float32's digits, so the graph can be half the size and quicker.
    is_narrow = state.description.encoder is not None
    if is_narrow:
        _narrow(model)
    _put_cast_first(model, takes, np.float32 if is_narrow else np.float64)
    rows = made_up_rows(state).astype(takes)
    try:
        found = Graph(model.SerializeToString())(features=rows)
    except Exception as error:  # ONNX Runtime raises types of its own.
        raise PerdureError(f"ONNX Runtime cannot run the learner's graph: {error}") from error
    require_agreement(state, rows, found["probabilities"], found.get("novelty"))
    return model


def made_up_rows(state: State) -> np.ndarray:
    """Features that are spread like those that were taught."""
    centre, spread = state.learner.extent()
    count = np.clip(_VALUES_AT_ONCE // max(len(centre), len(state.labels)), 4, 1_000)
    rows: np.ndarray = centre + spread * np.random.default_rng(0).normal(size=(count, len(centre)))
    return rows


def require_agreement(
    state: State, rows: np.ndarray, probabilities: Any, novelty: Any | None
) -> None:
    """Refuse an export whose answers for the features `rows` are not the model's."""
    error = np.abs(probabilities - state.probabilities(rows)).max()
    if novelty is not None:
        error = np.maximum(error, np.abs(novelty - state.novelty(rows)).max())
    if not error <= TOLERANCE:
        raise PerdureError(
            f"Nothing was written, since the export differs from the model by {error:.2g}."
        )


def _float32_changes_answers(state: State) -> bool:
    rows = made_up_rows(state)
    exact, rounded = (state.logits(x) for x in (rows, rows.astype(np.float32)))
    if state.multi_label:
        return bool(((exact > 0) != (rounded > 0)).any(1).mean() > _CHANGED_SHARE)
    return bool((exact.argmax(1) != rounded.argmax(1)).mean() > _CHANGED_SHARE)


def _from_formula(state: State, formula: Formula, with_novelty: bool) -> Any:
    from perdure.export.tracing import Traced, traced

    def answers(x: Traced) -> dict[str, Traced]:
        logits, novelty = formula(x)
        logits = logits[:, state.predicted] / state.calibration.temperature
        squashed = x.through("Sigmoid" if state.multi_label else "Softmax", logits)
        return {"probabilities": squashed, "novelty": novelty}

    gives = {"probabilities": (len(state.predicted),), **({"novelty": ()} if with_novelty else {})}
    return traced(answers, ("cast_features", state.description.n_features), gives)


def _from_module(state: State, with_novelty: bool) -> Any:
    torch = import_extra("torch", "research")

    from perdure.encoders.pytorch import as_onnx

    learner = state.learner
    modules = torch.nn.ModuleDict({"probabilities": copy.deepcopy(learner.module())})
    if with_novelty and (novelty := learner.novelty_module()) is not None:
        modules["novelty"] = novelty
    predicted = torch.tensor(state.predicted)

    def answers(x: Any) -> list[Any]:
        logits, *others = (module(x) for module in modules.values())
        logits = logits.index_select(1, predicted) / state.calibration.temperature
        probabilities = logits.sigmoid() if state.multi_label else logits.softmax(1)
        return [found.float() for found in (probabilities, *others)]

    example = torch.from_numpy(made_up_rows(state)[:2])
    try:
        return as_onnx(answers, modules, {"cast_features": example}, list(modules), simplify=False)
    except RuntimeError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200].rstrip(".")
        raise PerdureError(
            f"PyTorch {torch.__version__} cannot export the learner {learner.settings} ({cause}). "
            "A newer release may be able to."
        ) from error


def _narrow(model: Any) -> None:
    """Turn every float64 tensor, constant and cast of the graph into float32."""
    from onnx import TensorProto, numpy_helper

    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.DOUBLE:
            largest = np.finfo(np.float32).max
            values = numpy_helper.to_array(tensor).clip(-largest, largest).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(values), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.DOUBLE:
            attribute.i = TensorProto.FLOAT
    del graph.value_info[:]


def _put_cast_first(model: Any, outer: type, inner: type) -> None:
    """Let a graph that computes in the type `inner` take `features` of the type `outer`."""
    from onnx import helper

    (given,) = model.graph.input
    from_type, to_type = (helper.np_dtype_to_tensor_dtype(np.dtype(t)) for t in (outer, inner))
    model.graph.node.insert(0, helper.make_node("Cast", ["features"], [given.name], to=to_type))
    given.name, given.type.tensor_type.elem_type = "features", from_type


def _is_onnx(path: Path) -> bool:
    with path.open(
        "rb"
    ) as file:  # It starts with its format's version, then its producer or graph.
        start = file.read(3)
    return start[:1] == b"\x08" and start[2:] in (b"\x12", b"\x3a")
