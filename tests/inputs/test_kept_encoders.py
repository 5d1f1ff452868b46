"""A model loads its encoder once, and later processes find an ONNX copy of it."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from inputs.samples import noise, write
from inputs.tiny_encoders import static_folder, timm_folder
from perdure import Model
from perdure.data.cache import cache_folder
from perdure.encoders import copies, loading
from perdure.encoders.kept import Encoders
from perdure.errors import PerdureWarning
from perdure_runtime.pictures import decode

TEXTS = ["my card is lost", "where is the money", "the cafe", "transfer my money " * 20]
LABELS = ["card", "money", "cafe", "money"]

pytestmark = pytest.mark.filterwarnings("ignore:Cut texts")


def test_a_warm_model_needs_neither_its_encoders_files_nor_the_cache(tmp_path, text_encoder):
    folder, model = shutil.copytree(text_encoder, tmp_path / "encoder"), Model(width=32)
    model.learn(TEXTS, LABELS, encoder=str(folder))
    model.save(tmp_path / "m")
    loaded = Model.load(tmp_path / "m")
    expected = loaded.predict_proba(TEXTS)
    shutil.rmtree(folder)
    for warm in (model, loaded):
        np.testing.assert_allclose(warm.predict_proba(TEXTS), expected, atol=1e-9)
        warm.learn(["lost"], ["card"])
    assert not any(cache_folder().iterdir())


def test_threads_share_one_loading_and_get_their_own_features(monkeypatch, text_encoder):
    built, build = [], loading._built
    monkeypatch.setattr(loading, "_built", lambda *given: built.append(given) or build(*given))
    encoders = Encoders()

    def encode(text):
        encoder = encoders.text(text_encoder, "cpu", None)
        assert encoder.tokens(text).is_cut == (text == TEXTS[-1])
        return encoder.encode([text])

    with ThreadPoolExecutor(4) as pool:
        found = np.concatenate(list(pool.map(encode, TEXTS * 25)))
    np.testing.assert_array_equal(found, np.concatenate([encode(text) for text in TEXTS] * 25))
    assert len(built) == 1
    assert len(pickle.dumps(encoders)) < 100


def test_a_copy_serves_a_command_without_pytorch_and_undoes_the_originals_lesson(
    tmp_path, monkeypatch, text_encoder
):
    more, model = ["lost the card", "is my transfer lost"], Model(width=32)
    model.learn(TEXTS, LABELS, encoder=text_encoder, prompt="the ")
    expected = model.predict_proba(more)
    model.learn(more, ["card", "money"])
    model.save(tmp_path / "m")

    monkeypatch.setenv("PERDURE_ONNX", "1")
    with Model.editing(tmp_path / "m") as copied:
        copied.undo(more, ["card", "money"])
    np.testing.assert_allclose(copied.predict_proba(more), expected, atol=1e-3)
    data = write(tmp_path / "new.csv", f"text\n{TEXTS[0]}\n{TEXTS[-1]}\n")
    command = [sys.executable, "-X", "importtime", "-m", "perdure", "predict", tmp_path / "m", data]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=hidden)
    assert [line.split(",")[1] for line in done.stdout.splitlines()[1:]] == ["card", "money"]
    assert "Cut texts to the encoder's 32 tokens (1)" in done.stderr
    assert "onnxruntime" in done.stderr
    assert " torch\n" not in done.stderr


def test_a_damaged_copy_is_made_again(tmp_path, monkeypatch):
    folder = str(static_folder(tmp_path / "static"))
    expected = loading.load_text_encoder(folder).encode(TEXTS)
    monkeypatch.setenv("PERDURE_ONNX", "1")
    for _ in range(2):
        np.testing.assert_allclose(loading.load_text_encoder(folder).encode(TEXTS), expected, 1e-4)
        (graph,) = cache_folder().glob("encoders/*/encoder.onnx")
        assert graph.stat().st_size > 9
        graph.write_bytes(graph.read_bytes()[:9])


def test_a_copy_crops_as_the_original_does(tmp_path, monkeypatch):
    folder = str(timm_folder(tmp_path / "model", architecture="test_vit"))
    original = loading.load_image_encoder(folder)
    monkeypatch.setenv("PERDURE_ONNX", "1")
    copy = loading.load_image_encoder(folder)
    assert copy.identity == original.identity
    assert copy.prepare == copy.preparation
    for height, width in np.random.default_rng(0).integers(1, 200, (40, 2)):
        image = decode(noise(0, height, width))
        np.testing.assert_allclose(copy.prepare(image), original.prepare(image), atol=1e-5)
    monkeypatch.setattr(loading, "_built", None)  # A model asks for the size that it was told.
    assert loading.load_image_encoder(known=original.identity).identity == original.identity


def test_an_unfaithful_copy_is_refused_once_and_for_all(tmp_path):
    original = loading.load_text_encoder(str(static_folder(tmp_path / "static")))
    other = replace(original, run=lambda texts, prompt: 1.001 * original.run(texts, prompt))
    with pytest.warns(PerdureWarning, match="other features.*PyTorch instead"):
        assert copies.keep(other, None) is None
    assert copies.keep(replace(other, write=None), None) is None
    assert not list(cache_folder().glob("encoders/*/"))
