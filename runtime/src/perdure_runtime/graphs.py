"""Running one ONNX file."""

import os
from pathlib import Path

import numpy as np


class Graph:
    """Maps named arrays to named arrays, on the CPU. Several threads may call it at once.

    Args:
        threads: how many share one call. By default `OMP_NUM_THREADS`, or else every core.
    """

    def __init__(self, source: Path | bytes, threads: int | None = None) -> None:
        import onnxruntime

        usual = os.environ.get("OMP_NUM_THREADS", "")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or (int(usual) if usual.isdecimal() else 0)
        options.log_severity_level = 4  # What goes wrong is raised as well.
        # Idle threads would go on spinning, on the cores that the next step needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        self._outputs = [output.name for output in self._session.get_outputs()]

    def __call__(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))
