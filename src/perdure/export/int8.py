"""An encoder's graph with its weights, and the inputs of its products, rounded to 8 bits."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from perdure.encoders.architectures import FUSED, LARGE_TABLE, GraphWriter
from perdure.errors import PerdureError
from perdure_runtime.features import Graph

_WEIGHT_LEVELS = 63  # With more, sums of pairs overflow on processors that lack VNNI.


def quantise(folder: Path, inputs: list[dict[str, np.ndarray]]) -> None:
    """Rewrite `encoder.onnx`. A few sample `inputs` show the range of each channel.

    A few channels of a transformer are far larger than the rest, and would take all the levels. So
    half of each channel's range, on a log scale, is moved into the weights first (SmoothQuant, Xiao
    et al. 2023).
    """
    model = onnx.load(folder / "encoder.onnx")
    graph = model.graph
    matrices = {one.name: one for one in graph.initializer if len(one.dims) == 2}

    def is_product(node: onnx.NodeProto) -> bool:
        return node.op_type in ("MatMul", "Attention") and node.input[1] in matrices

    if not (watched := {node.input[0] for node in graph.node if is_product(node)}):
        raise PerdureError("--int8 is for transformers, and this encoder has no such products.")
    graph.output.extend(helper.make_empty_tensor_value_info(name) for name in watched)
    run = Graph(model.SerializeToString())
    samples = [run(**one) for one in inputs]
    del graph.output[1:]

    new = GraphWriter("int8 ")

    def product(x: str, name: str) -> str:
        seen = np.vstack([sample[x].reshape(-1, sample[x].shape[-1]) for sample in samples])
        ranges = np.abs(seen).max(0)
        moved = np.sqrt(np.maximum(ranges, max(np.median(ranges), 1e-6)))
        levels, steps = _rounded(numpy_helper.to_array(matrices[name]).T * moved, _WEIGHT_LEVELS)
        x = new.node("Mul", x, 1 / moved)
        return new.node("DynamicQuantizeMatMul", x, levels.T, steps[:, 0], domain=FUSED)

    for node in graph.node:
        if is_product(node):
            x = product(*node.input[:2])
            if node.op_type == "Attention":
                thirds = [f"{x}.{part}" for part in "qkv"]
                new.graph.node.append(helper.make_node("Split", [x], thirds, axis=2, num_outputs=3))
                heads = helper.get_node_attr_value(node, "num_heads")
                parts = *thirds, *node.input[2:]
                x = new.node("MultiHeadAttention", *parts, num_heads=heads, domain=FUSED)
        elif (
            node.op_type == "Gather" and node.input[1] == "input_ids" and node.input[0] in matrices
        ):
            levels, steps = _rounded(numpy_helper.to_array(matrices[node.input[0]]), 127)
            x = new.node("Cast", new.node("Gather", levels, "input_ids"), to=onnx.TensorProto.FLOAT)
            x = new.node("Mul", x, new.node("Gather", steps, "input_ids"))
        else:
            new.graph.node.append(node)
            continue
        new.graph.node.append(helper.make_node("Identity", [x], node.output))
    used = {name for node in new.graph.node for name in node.input}
    new.graph.initializer.extend(one for one in graph.initializer if one.name in used)
    new.graph.input.extend(graph.input)
    new.graph.output.extend(graph.output)
    new.save(folder)
    (folder / LARGE_TABLE).unlink(missing_ok=True)


def _rounded(matrix: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """int8 levels, and the float32 step [rows, 1] of each row."""
    steps = np.maximum(np.abs(matrix).max(1, keepdims=True), 1e-12) / largest
    return np.rint(matrix / steps).astype(np.int8), steps.astype(np.float32)
