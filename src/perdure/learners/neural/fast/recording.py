"""Repeating a fixed computation without the Python and the autograd engine that first ran it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Outcome = TypeVar("Outcome")


class Recording(Generic[Outcome]):
    """Runs `function` once, noting the kernels it calls, and afterwards calls only those.

    Every kernel writes over its first result, so views need no repeating and nothing is
    allocated. It is to a processor what a captured graph is to a GPU, and has the same terms:
    the function's course may depend on shapes but not on values, any other tensor that it reads
    must change in place only, and each repeat writes over `outcome`.
    """

    def __init__(self, function: Callable[..., Outcome], inputs: Sequence[Tensor]) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        with _Recorder() as recorder:
            self.outcome = function(*(tensor.detach() for tensor in self._inputs))
        self._kernels = recorder.kernels

    def repeat(self, inputs: Sequence[Tensor]) -> None:
        with torch.inference_mode():
            for held, given in zip(self._inputs, inputs, strict=True):
                held.copy_(given)
            for kernel in self._kernels:
                kernel()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels: list[Callable[[], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first kernel imports the compiler, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        if func._schema.is_mutable:
            self.kernels.append(partial(func._op, *args, **kwargs))
        elif func.is_view or func.overloadpacket is torch.ops.aten._unsafe_view:
            pass
        elif (writer := _writing_form(func)) and all(one is not None for one in results):
            into = dict(zip(writer[1], results, strict=True))
            self.kernels.append(partial(writer[0], *args, **kwargs, **into))
        else:
            self.kernels.append(partial(_copy_results, results, partial(func, *args, **kwargs)))
        return result


@cache
def _writing_form(func: Any) -> tuple[Callable[..., object], list[str]] | None:
    """The overload that does what `func` does into given tensors, and those arguments' names."""
    wanted = [(argument.name, argument.type) for argument in func._schema.arguments]
    for name in func.overloadpacket.overloads():
        form = getattr(func.overloadpacket, name)
        arguments = form._schema.arguments
        outputs = [argument.name for argument in arguments if argument.is_out]
        if outputs and wanted == [(one.name, one.type) for one in arguments if not one.is_out]:
            return form._op, outputs
    return None


def _copy_results(results: Sequence[Tensor | None], kernel: Callable[[], Any]) -> None:
    fresh = kernel()
    for held, new in zip(results, fresh if isinstance(fresh, tuple) else [fresh], strict=True):
        if held is not None:
            held.copy_(new)
