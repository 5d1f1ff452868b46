import subprocess
import sys

import pytest
import torch

from perdure.devices import resolve_device
from perdure.encoders import loading
from perdure.errors import PerdureError, PerdureWarning


def test_devices_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_device("auto") == "cpu"
    with pytest.raises(PerdureError, match="--device cpu"):
        resolve_device("cuda")
    with pytest.raises(PerdureError, match="auto, cpu, cuda"):
        resolve_device("gpu")


def test_a_gpu_without_kernels_is_passed_over(monkeypatch):
    def launch(*_, device):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with ...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", launch)
    with pytest.warns(PerdureWarning, match="Using the CPU.*no kernel image"):
        assert resolve_device("auto") == "cpu"
    with pytest.raises(PerdureError, match=r"no kernel image.*--device cpu"):
        resolve_device("cuda:0")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_finding_no_gpu_does_not_import_pytorch():
    program = (
        "import sys; from perdure.devices import resolve_device;"
        "print(resolve_device('auto'), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"cpu", b"False"]


def test_a_gpu_is_used_only_by_libraries_that_are_installed(monkeypatch, text_encoder):
    monkeypatch.setattr("ctypes.CDLL", lambda name: "a driver")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with monkeypatch.context() as light:
        light.setitem(sys.modules, "torch", None)
        assert resolve_device("auto") == "cpu"
        with pytest.raises(PerdureError, match="'research' extra"):
            resolve_device("cuda")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    monkeypatch.setattr(loading, "resolve_device", lambda device: "cuda")
    assert loading.load_text_encoder(text_encoder, "auto").read(["my card"]).shape == (1, 16)
