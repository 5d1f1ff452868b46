"""A PyTorch function as an ONNX graph."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from perdure.errors import import_extra

OPSET = 18


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any], weights: nn.Module) -> None:
        super().__init__()
        self.function, self.weights = function, weights

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        return self.function(*inputs)


def as_onnx(
    function: Callable[..., Any],
    weights: nn.Module,
    examples: Mapping[str, Tensor],
    outputs: Sequence[str],
    free_axes: Sequence[str] = ("rows",),
    simplify: bool = True,
) -> Any:
    """The `onnx.ModelProto` of `function`, whose tensors are all in `weights`.

    The inputs' leading axes, named by `free_axes`, may have any length. In `examples` they must be
    longer than one, or they would be fixed. To `simplify` makes a large graph start sooner, but
    drops a tiny added constant as if it were zero, even one that guards a division.
    """
    import_extra("onnxscript", "onnx")
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)  # It reports on operators and packages that are not used here.
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Function(function, weights).eval(),
                (list(examples.values()),),
                input_names=list(examples),
                output_names=list(outputs),
                dynamic_shapes=([dict(enumerate(free_axes)) for _ in examples],),
                opset_version=OPSET,
                dynamo=True,
                optimize=simplify,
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
    return model
