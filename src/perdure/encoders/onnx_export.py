"""A PyTorch function as an ONNX graph."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
    onnx = import_extra("onnx", "onnx")
    module, inputs = _Function(function, weights).eval(), (list(examples.values()),)
    axes = dict(enumerate(free_axes))
    options: dict[str, Any] = {
        "input_names": list(examples),
        "output_names": list(outputs),
        "opset_version": OPSET,
        "verbose": False,
    }
    with _quiet():
        # The tracing exporter is on its way out, but the one after it began with many gaps.
        if torch.__version__ < "2.9":
            file: Any = io.BytesIO()
            free = dict.fromkeys(examples, axes) | {name: {0: free_axes[0]} for name in outputs}
            with suppress(torch.onnx.OnnxExporterError):
                torch.onnx.export(module, inputs, file, dynamic_axes=free, dynamo=False, **options)
                return onnx.load_from_string(file.getvalue())
        import_extra("onnxscript", "onnx")
        options |= {"dynamic_shapes": ([axes for _ in examples],), "optimize": simplify}
        program = torch.onnx.export(module, inputs, dynamo=True, **options)
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter's notes hold stack traces, and with them this machine's paths.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on operators and packages that are not used here."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)
