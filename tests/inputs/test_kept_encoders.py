"""A process loads an encoder once for all its models, and later processes find its ONNX copy."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from inputs.samples import noise, write
from inputs.tiny_encoders import static_folder, text_folder, timm_folder
from perdure import Model
from perdure.data.cache import cache_folder
from perdure.encoders import architectures, copies, loading
from perdure.errors import PerdureWarning
from perdure_runtime.features import TextGraph
from perdure_runtime.pictures import decode

TEXTS = ["my card is lost", "where is the money", "the cafe", "transfer my money " * 20]
LABELS = ["card", "money", "cafe", "money"]


@pytest.fixture(autouse=True)
def new_process():
    loading.forget()


def test_a_warm_model_needs_neither_its_encoders_files_nor_the_cache(tmp_path, text_encoder):
    folder, model = shutil.copytree(text_encoder, tmp_path / "encoder"), Model(width=32)
    model.learn(TEXTS, LABELS, encoder=str(folder))
    model.save(tmp_path / "m")
    expected = model.predict_proba(TEXTS)
    shutil.rmtree(folder)
    shutil.rmtree(cache_folder())
    for warm in (model, Model.load(tmp_path / "m")):
        np.testing.assert_allclose(warm.predict_proba(TEXTS), expected, atol=1e-9)
        warm.learn(["lost"], ["card"])
    assert not cache_folder().exists()


def test_threads_and_models_share_one_loading(tmp_path, monkeypatch, text_encoder):
    opened, load = [], TextGraph.__init__
    monkeypatch.setattr(TextGraph, "__init__", lambda *given: opened.append(load(*given)))
    known = loading.load_text_encoder(text_encoder).identity
    moved = str(shutil.copytree(text_encoder, tmp_path / "moved"))

    def encode(text):
        ways = [{"name": text_encoder}, {"known": known}, {"known": replace(known, name=moved)}]
        return loading.load_text_encoder(**ways[len(text) % 3]).read([text])

    loading.forget()
    with ThreadPoolExecutor(4) as pool:
        found = np.concatenate(list(pool.map(encode, TEXTS * 10)))
    np.testing.assert_array_equal(found, np.concatenate([encode(text) for text in TEXTS] * 10))
    loading.load_text_encoder(text_encoder, prompt="the ")
    assert len(opened) == 2


def test_a_copy_undoes_the_originals_lesson(tmp_path, monkeypatch, text_encoder):
    monkeypatch.setenv("PERDURE_ONNX", "0")
    more, model = ["lost the card", "is my transfer lost"], Model(width=32)
    model.learn(TEXTS, LABELS, encoder=text_encoder, prompt="the ")
    expected = model.predict_proba(more)
    model.learn(more, ["card", "money"])
    monkeypatch.delenv("PERDURE_ONNX")
    model.undo(more, ["card", "money"])
    np.testing.assert_allclose(model.predict_proba(more), expected, atol=1e-3)


def test_texts_and_pictures_need_no_pytorch_and_nothing_reports_home(
    tmp_path, text_encoder, picture_encoder
):
    program = f"""
import os, sys
import numpy as np
from perdure import Model, PerdureError

class Light:
    def find_spec(name, *_):
        if name in ("onnxruntime", "huggingface_hub"):
            assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
        if name in ("torch", "transformers", "timm", "sentence_transformers"):
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Light)
pictures = list(np.random.default_rng(0).integers(0, 256, (4, 30, 30, 3), np.uint8))
for inputs, encoder in (({TEXTS}, {text_encoder!r}), (pictures, {picture_encoder!r})):
    model = Model(width=32, device="auto")
    model.learn(inputs, {LABELS}, encoder=encoder)
    assert model.predict(inputs) == {LABELS}
    model.export("bundle", bundle=True)
    model.export("model.onnx")
assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"
for needs_more in (
    lambda: Model("mlp"),
    lambda: Model().learn(["a"], ["a"], encoder={str(static_folder(tmp_path / "static"))!r}),
    lambda: Model().learn(pictures, {LABELS}, encoder="resnet18"),
):
    try:
        needs_more()
    except PerdureError as error:
        print(str(error).split()[-1])
"""
    plain = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    said = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=plain)
    assert said.split() == [b'".[research]"', b'".[text]"', b'".[vision]"']


def test_a_damaged_copy_is_made_again_and_an_unwritable_cache_is_done_without(
    tmp_path, monkeypatch, text_encoder
):
    expected = loading.load_text_encoder(text_encoder).read(TEXTS)
    (graph,) = cache_folder().glob("encoders/*/encoder.onnx")
    graph.write_bytes(graph.read_bytes()[:9])
    for cache in (cache_folder(), write(tmp_path / "a file", "")):
        monkeypatch.setenv("PERDURE_CACHE", str(cache))
        loading.forget()
        np.testing.assert_array_equal(loading.load_text_encoder(text_encoder).read(TEXTS), expected)
    assert graph.stat().st_size > 9


def test_a_large_table_is_a_file_of_its_own(tmp_path, monkeypatch, text_encoder):
    expected = loading.load_text_encoder(text_encoder).read(TEXTS)
    monkeypatch.setattr(architectures, "_LARGE_BYTES", 0)
    shutil.rmtree(cache_folder())
    loading.forget()
    model = Model(width=32)
    model.learn(TEXTS, LABELS, encoder=text_encoder)
    np.testing.assert_array_equal(loading.load_text_encoder(text_encoder).read(TEXTS), expected)
    for _ in range(2):  # The second export replaces the first, and finds the cache emptied.
        model.export(tmp_path / "bundle", bundle=True)
        shutil.rmtree(cache_folder())
    assert (tmp_path / "bundle" / "text" / "encoder.data").exists()


def test_another_text_encoder_is_exported_with_its_truncate_dim(tmp_path, monkeypatch):
    folder = static_folder(tmp_path / "static")
    write(folder / "config_sentence_transformers.json", '{"truncate_dim": 5}')
    copy = loading.load_text_encoder(str(folder))
    assert isinstance(copy.read.run, TextGraph)
    monkeypatch.setenv("PERDURE_ONNX", "0")
    original = loading.load_text_encoder(str(folder))
    np.testing.assert_allclose(copy.read(TEXTS), original.read(TEXTS), atol=1e-5)


def test_a_copy_crops_as_the_original_does(tmp_path, monkeypatch):
    folder = str(timm_folder(tmp_path / "model", architecture="test_vit"))
    copy = loading.load_image_encoder(folder, crop=True)
    assert copy.prepare == copy.preparation
    with monkeypatch.context() as patch:
        patch.setenv("PERDURE_ONNX", "0")
        original = loading.load_image_encoder(folder, crop=True)
    assert copy.identity == original.identity
    for height, width in np.random.default_rng(0).integers(1, 200, (40, 2)):
        image = decode(noise(0, height, width))
        np.testing.assert_allclose(copy.prepare(image), original.prepare(image), atol=1e-5)
    loading.forget()
    monkeypatch.setattr(copies, "build", None)  # A model asks for the size that it was told.
    assert loading.load_image_encoder(known=original.identity).identity == original.identity


def test_an_unfaithful_copy_is_refused_once_and_for_all(tmp_path, monkeypatch, text_encoder):
    true = loading.load_text_encoder(text_encoder)
    other = replace(true, read=replace(true.read, run=lambda *given: 1.001 * true.read.run(*given)))
    monkeypatch.setattr(architectures, "writer", lambda *_: None)
    monkeypatch.setattr(copies, "_original", lambda *_: other)
    folder = str(text_folder(tmp_path / "other", seed=1))
    with pytest.warns(PerdureWarning, match="other features.*PyTorch instead"):
        assert loading.load_text_encoder(folder).read.run is other.read.run
    loading.forget()
    monkeypatch.setattr(copies, "write_copy", None)
    assert loading.load_text_encoder(folder).read.run is other.read.run
    assert len(list(cache_folder().glob("encoders/[!.]*/"))) == 1
