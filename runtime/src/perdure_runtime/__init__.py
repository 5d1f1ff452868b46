"""Predicts with a bundle that perdure exported, without PyTorch.

model = perdure_runtime.load("bundle")
model.predict(["Where is my card?"])
"""

import os

from perdure_runtime.bundle import Answer, Bundle, is_bundle, load
from perdure_runtime.errors import InputError

__all__ = ["Answer", "Bundle", "InputError", "is_bundle", "load"]

# ONNX Runtime reports to its maker unless this is set before it loads, which is at first use.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
