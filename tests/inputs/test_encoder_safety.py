"""Whoever writes a model file chooses its encoder, and must not be able to run code through it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from inputs.samples import picture, read, write
from inputs.tiny_encoders import timm_folder, transformers_folder
from perdure.errors import PerdureError


def change(path, **settings):
    before = json.loads(path.read_text()) if path.exists() else {}
    write(path, json.dumps(before | settings))


def with_code(folder):
    """Put a module in the folder. The file that is returned exists once the module has run."""
    ran = folder / "ran"
    write(folder / "custom.py", f"open({str(ran)!r}, 'w').close()\nclass Thing: pass\n")
    return ran


@pytest.fixture
def text_model(tmp_path, text_encoder):
    return shutil.copytree(text_encoder, tmp_path / "model")


def read_picture(folder):
    return read([picture(folder.parent / "p.png")], labels=["x"], encoder=str(folder))


def read_text(folder):
    return read(["hello"], labels=["x"], encoder=str(folder))


@pytest.mark.parametrize("make", [timm_folder, transformers_folder])
def test_pickled_weights_are_not_read(tmp_path, make):
    weights = make(folder := tmp_path / "model") / "model.safetensors"
    torch.save(load_file(weights), folder / "pytorch_model.bin")
    weights.unlink()
    with pytest.raises(PerdureError, match="pickle"):
        read_picture(folder)


def test_an_architecture_that_brings_its_own_code_is_refused(tmp_path, text_model):
    own = {"AutoConfig": "custom.Thing", "AutoModel": "custom.Thing"}
    for folder, load in (
        (transformers_folder(tmp_path / "v"), read_picture),
        (text_model, read_text),
    ):
        ran = with_code(folder)
        change(folder / "config.json", model_type="custom", auto_map=own)
        with pytest.raises(PerdureError, match="Cannot use the encoder"):
            load(folder)
        assert not ran.exists()


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config.json", {"_attn_implementation": "someone/kernel"}),
        ("config.json", {"transformers_weights": "adapter_model.bin"}),
        ("config.json", {"quantization_config": {"quant_method": "eetq"}}),
        ("config.json", {"model_type": "timm_wrapper"}),
        ("adapter_config.json", {"peft_type": "LORA"}),
        ("sentence_bert_config.json", {"model_args": {"trust_remote_code": True}}),
        ("sentence_bert_config.json", {"model_args": {"weights_only": False}}),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "elsewhere"}),
        ("2_Dense/config.json", {"activation_function": "torch.distributed.run.main"}),
        ("model.safetensors.index.json", {"weight_map": {"a": "pytorch_model.bin"}}),
    ],
)
def test_a_setting_that_leads_to_code_is_refused(text_model, file, settings):
    read_text(text_model)  # The sound encoder's copy must not stand in for the changed one.
    change(text_model / file, **settings)
    with pytest.raises(PerdureError, match="Refused the encoder"):
        read_text(text_model)


@pytest.mark.parametrize(
    "stage",
    [
        {"type": "custom.Thing", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "../elsewhere"},
        {"type": "sentence_transformers.models.Dense", "path": "1_Pooling"},
    ],
)
def test_a_stage_of_unknown_origin_is_refused(text_model, stage):
    ran = with_code(text_model)
    write(text_model / "modules.json", json.dumps([{"name": "0", **stage}]))
    with pytest.raises(PerdureError, match="Refused the encoder"):
        read_text(text_model)
    assert not ran.exists()


@pytest.mark.usefixtures("through_pytorch")
def test_an_ordinary_dense_stage_is_accepted(text_model):
    stages = json.loads((text_model / "modules.json").read_text())[:2]
    stages.append({"name": "2", "path": "2_Dense", "type": "sentence_transformers.models.Dense"})
    write(text_model / "modules.json", json.dumps(stages))
    tanh = "torch.nn.modules.activation.Tanh"
    change(
        text_model / "2_Dense/config.json", in_features=16, out_features=2, activation_function=tanh
    )
    weights = {"linear.weight": torch.zeros(2, 16), "linear.bias": torch.tensor([0.0, 20.0])}
    save_file(weights, text_model / "2_Dense/model.safetensors")
    assert read_text(text_model).features.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "local-dir:elsewhere"}, "not an architecture"),
        ({"model_args": {"checkpoint_path": "weights.pth"}}, "Refused the encoder"),
    ],
)
def test_timm_cannot_be_sent_to_other_weights(tmp_path, settings, message):
    change(timm_folder(tmp_path / "model") / "config.json", **settings)
    with pytest.raises(PerdureError, match=message):
        read_picture(tmp_path / "model")
