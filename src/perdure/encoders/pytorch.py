"""What the encoders that need PyTorch share: safe loading, full precision, and export to ONNX."""

import io
import logging
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from perdure.encoders.architectures import OPSET
from perdure.errors import PerdureError, import_extra

DATA_ONLY = {"trust_remote_code": False, "local_files_only": True}
_POOLER = re.compile(r"(\w+\.)?pooler\.")  # Older releases put the architecture's name first.

_lock = threading.Lock()
_users = 0
_before: list[tuple[object, str, object]] = []


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Keep a library from drawing on the global generator, and from reporting unused weights."""
    from transformers.utils import logging as reports

    verbosity, had_bars = reports.get_verbosity(), reports.is_progress_bar_enabled()
    reports.set_verbosity_error()
    reports.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        reports.set_verbosity(verbosity)
        if had_bars:
            reports.enable_progress_bar()


def with_every_weight(kind: Any, folder: Path, name: str, **options: Any) -> tuple[Any, bool]:
    """The transformers model in `folder`, and whether its pooler, if it has one, was trained."""
    model, report = kind.from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, **DATA_ONLY, **options
    )
    # The library fills missing weights with random ones, which differ in each process.
    missing = sorted(key for key in report["missing_keys"] if "mask_token" not in key)
    if needed := [key for key in missing if not _POOLER.match(key)]:
        raise PerdureError(f"The encoder {name} lacks weights, such as {needed[0]!r}.")
    return model, not missing


def _switches() -> list[tuple[object, str, object]]:
    """Each global switch, with the value that forbids TF32 and bfloat16."""
    backends: Any = torch.backends
    if not hasattr(backends.cudnn, "conv"):  # Before PyTorch 2.9.
        return [(owner, "allow_tf32", False) for owner in (backends.cuda.matmul, backends.cudnn)]
    cpu = backends.mkldnn
    owners = (backends.cuda.matmul, backends.cudnn.conv, cpu.matmul, cpu.conv)
    return [(owner, "fp32_precision", "ieee") for owner in owners]


@contextmanager
def full_precision(device: str) -> Iterator[None]:
    """TF32 keeps three digits, too few for a lesson to be subtracted after another device read it.

    The switches are the whole process's, so the last thread to leave puts them back.
    """
    global _users
    with _lock:
        if not _users:
            _before[:] = [(owner, name, getattr(owner, name)) for owner, name, _ in _switches()]
            for switch in _switches():
                setattr(*switch)
        _users += 1
    try:
        with torch.inference_mode(), torch.autocast(torch.device(device).type, enabled=False):
            yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                for switch in _before:
                    setattr(*switch)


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
        import_extra("onnxscript", "research")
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
