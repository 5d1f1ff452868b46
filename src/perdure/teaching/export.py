"""One ONNX file from features to probabilities."""

import copy
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from perdure.errors import import_extra
from perdure.inputs.description import InputDescription
from perdure.storage import write_atomically
from perdure.teaching.knowledge import Knowledge

OPSET = 18


class _Probabilities(nn.Module):
    def __init__(self, knowledge: Knowledge) -> None:
        super().__init__()
        self.logits = copy.deepcopy(knowledge.learner.module()).to("cpu", torch.float32)
        self.predicted = nn.Buffer(torch.tensor(knowledge.predicted))

    def forward(self, features: Tensor) -> Tensor:
        return torch.index_select(self.logits(features), 1, self.predicted).softmax(1)


def export_onnx(path: Path, knowledge: Knowledge, description: InputDescription) -> None:
    """Write a graph from float32 `features` [rows, features] to `probabilities` [rows, classes]."""
    onnx = import_extra("onnx", "onnx")
    import_extra("onnxscript", "onnx")
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)  # It reports on operators and packages that are not used here.
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Probabilities(knowledge).eval(),
                (torch.zeros(2, description.n_features),),  # One row would fix the count.
                input_names=["features"],
                output_names=["probabilities"],
                dynamic_shapes=({0: torch.export.Dim("rows")},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        log.setLevel(level)
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter's notes hold stack traces, and with them this machine's paths.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]
    facts = {"classes": knowledge.classes, "input": description.to_json()}
    onnx.helper.set_model_props(model, {key: json.dumps(fact) for key, fact in facts.items()})
    write_atomically(path, model.SerializeToString())
