"""Turns a NumPy formula into an ONNX graph, so that the mathematics is written only once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

OPSET = 18
# Only operators that ONNX Runtime has in float64.
_OPERATORS: dict[Any, str] = {
    **{np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.power: "Pow"},
    **{np.negative: "Neg", np.absolute: "Abs", np.sign: "Sign", np.sqrt: "Sqrt", np.sin: "Sin"},
    **{np.exp: "Exp", np.log: "Log", np.maximum: "Max", np.minimum: "Min", np.matmul: "MatMul"},
    **{np.equal: "Equal", np.greater: "Greater", np.invert: "Not", np.where: "Where"},
}


class Traced(NDArrayOperatorsMixin):
    """Stands in for a float64 array whose first axis is the rows, and notes what is done to it."""

    def __init__(self, name: str, nodes: list[NodeProto], constants: list[TensorProto]) -> None:
        self.name, self._nodes, self._constants = name, nodes, constants

    def through(self, operator: str, *inputs: Any, **attributes: Any) -> "Traced":
        """The result of an ONNX operator on traced values, arrays and numbers."""
        names = [one.name if isinstance(one, Traced) else self._constant(one) for one in inputs]
        output = f"value_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return Traced(output, self._nodes, self._constants)

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" and array.ndim else np.float64)
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return str(self._constants[-1].name)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in _OPERATORS:
            return NotImplemented
        return self.through(_OPERATORS[ufunc], *inputs)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function is np.concatenate:
            return self.through("Concat", *inputs[0], axis=options["axis"])
        if function is np.clip:
            return self.through("Min", self.through("Max", self, inputs[1]), inputs[2])
        return self.__array_ufunc__(function, "__call__", *inputs, **options)

    def __getitem__(self, index: tuple[slice, Any]) -> "Traced":
        """All rows, and a slice of the columns, a list of them, or a new axis."""
        _, columns = index
        if columns is None:
            return self.through("Unsqueeze", self, [1])
        if isinstance(columns, slice):
            stop = np.iinfo(np.int64).max if columns.stop is None else columns.stop
            return self.through("Slice", self, [columns.start or 0], [stop], [1])
        return self.through("Gather", self, columns, axis=1)

    def sum(self, axis: int) -> "Traced":
        return self.through("ReduceSum", self, [axis], keepdims=0)

    def max(self, axis: int) -> "Traced":
        return self.through("ReduceMax", self, [axis], keepdims=0)


def traced(
    formula: Callable[[Traced], Mapping[str, Traced]],
    takes: tuple[str, int],
    gives: Mapping[str, tuple[int, ...]],
) -> ModelProto:
    """The graph from the float64 input with the name and width `takes` to float32 outputs.

    `gives` has each output's shape after the rows.
    """
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []
    found = formula(Traced(takes[0], nodes, constants))
    nodes += [helper.make_node("Cast", [found[n].name], [n], to=TensorProto.FLOAT) for n in gives]
    given = helper.make_tensor_value_info(takes[0], TensorProto.DOUBLE, ["rows", takes[1]])
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", *shape])
        for name, shape in gives.items()
    ]
    graph = helper.make_graph(nodes, "readout", [given], outputs, constants)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
