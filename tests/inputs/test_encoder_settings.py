"""Prompts, scripts, whole pictures, depths and pooling."""

import io
import json
import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, PngImagePlugin
from safetensors.torch import load_file, save_file

from inputs.samples import noise, picture, read, write
from inputs.tiny_encoders import WORDS, static_folder, transformers_folder
from perdure.data.pictures import read_pixels
from perdure.errors import PerdureError

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.25])


def encoded(data, encoder=None, **options):
    return read(data, label_use="ignored", encoder=encoder and str(encoder), **options)


def as_released(description, **fields):
    return replace(description, encoder=replace(description.encoder, **fields))


def stretched(path):
    pixels = np.array(Image.open(path).resize((28, 28), Image.BICUBIC)) / 255
    return torch.tensor((pixels - MEAN) / STD).float().permute(2, 0, 1)[None]


def test_a_prompt_is_put_before_each_text_and_remembered(text_encoder):
    first = encoded(["card"], text_encoder, prompt="where is my ")
    np.testing.assert_allclose(first.features, encoded(["where is my card"], text_encoder).features)
    np.testing.assert_allclose(encoded(["card"], known=first.description).features, first.features)
    with pytest.raises(PerdureError, match="prompts differ"):
        encoded(["card"], known=first.description, prompt="the ")


@pytest.mark.usefixtures("through_pytorch")
def test_static_embeddings_are_the_mean_of_the_words(tmp_path):
    folder = static_folder(tmp_path / "static")
    vectors = load_file(folder / "model.safetensors")["embeddings"]
    mean = vectors[[2 + WORDS.index(word) for word in ("my", "card")]].mean(0)
    np.testing.assert_allclose(encoded(["my card"], folder).features[0], mean / mean.norm(), 1e-5)


def test_a_text_encoder_with_other_names_for_its_weights_is_refused(tmp_path, text_encoder):
    file = shutil.copytree(text_encoder, tmp_path / "model") / "model.safetensors"
    save_file({f"student.{key}": value.clone() for key, value in load_file(file).items()}, file)
    with pytest.raises(PerdureError, match="lacks weights"):
        encoded(["card"], file.parent)


def test_an_unknown_script_is_pointed_out_but_one_emoji_is_not(text_encoder):
    said = encoded(["where is my card 😀", "ขอสั่งข้าว มันไก่", "😀"], text_encoder).said
    assert "paraphrase-multilingual" in said
    assert "(2): item 1 (2 of 2 tokens unknown), item 2 (1 of 1 tokens unknown)." in said


@torch.no_grad()
def test_a_new_model_sees_the_whole_picture_and_an_old_one_its_middle(tmp_path):
    folder, pixels = transformers_folder(tmp_path / "model"), noise(0, 50, 150)
    clean, stained = tmp_path / "clean.png", tmp_path / "stained.png"
    Image.fromarray(pixels).save(clean)
    pixels[:, :30] = 0
    Image.fromarray(pixels).save(stained)
    new = encoded([clean, stained], folder)
    expected = transformers.Dinov2Model.from_pretrained(folder)(stretched(stained)).pooler_output
    np.testing.assert_allclose(new.features[1:], expected, atol=1e-4)
    old = encoded([clean, stained], known=as_released(new.description, whole=False))
    np.testing.assert_allclose(*old.features, atol=1e-6)
    assert "crops" in old.description.difference(new.description)
    with pytest.raises(PerdureError, match="crops"):
        encoded([clean], known=new.description, crop=True)


@pytest.mark.usefixtures("through_pytorch")
@pytest.mark.parametrize("kind", ["IJepaModel", "SiglipVisionModel"])
@torch.no_grad()
def test_without_a_class_token_the_patches_are_averaged(tmp_path, kind):
    folder, path = transformers_folder(tmp_path / "model", kind=kind), picture(tmp_path / "p.png")
    patches = getattr(transformers, kind).from_pretrained(folder)(stretched(path)).last_hidden_state
    new = encoded([path], folder)
    np.testing.assert_allclose(new.features, patches.mean(1), atol=1e-4)
    old = encoded([path], known=as_released(new.description, patch_mean=False))
    np.testing.assert_allclose(old.features, patches[:, 0], atol=1e-4)


def test_a_picture_gives_the_same_features_as_a_file_bytes_or_an_image(tmp_path, picture_encoder):
    path, upright = tmp_path / "turned.png", Image.Exif()
    upright[274] = 6
    Image.fromarray(noise(0)).save(path, exif=upright)
    with Image.open(path) as image:
        got = encoded([path, path.read_bytes(), image, b"junk"], picture_encoder)
        assert image.size == (48, 40)
    np.testing.assert_allclose(got.features, got.features[[0, 0, 0]], atol=1e-5)
    assert got.usable == [True, True, True, False]


LEVELS = np.arange(256, dtype=np.uint16).reshape(16, 16)


def deep(white, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(np.rint(LEVELS / 255 * white).astype(np.uint16)).save(file, kind, **options)
    return file.getvalue()


def with_significant_bits(bits):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"sBIT", struct.pack("B", bits))
    return {"pnginfo": chunks}


@pytest.mark.parametrize(
    "content",
    [
        deep(4095, **with_significant_bits(12)),
        deep(1023, **with_significant_bits(10)),
        deep(65535, **with_significant_bits(12)),  # Stretched, as the standard asks.
        deep(4095, "TIFF", tiffinfo={281: 4095}),
        b"P5 16 16 1023\n" + np.rint(LEVELS / 255 * 1023).astype(">u2").tobytes(),
    ],
    ids=["png-12", "png-10", "png-stretched", "tiff", "pgm"],
)
def test_a_declared_depth_is_used(content):
    np.testing.assert_array_equal(read_pixels(content)[..., 0], LEVELS)


def test_an_undeclared_depth_warns_every_time_until_it_is_given(tmp_path, picture_encoder):
    for white in (4095, 65535):
        write(tmp_path / "scans" / f"{white}.png", deep(white))
    for _ in range(2):
        assert "--bit-depth" in (said := encoded(tmp_path / "scans", picture_encoder).said)
        assert "65535.png" not in said
    given = encoded(tmp_path / "scans", picture_encoder, bit_depth=12)
    later = encoded(tmp_path / "scans", known=given.description)
    np.testing.assert_allclose(later.features, given.features[::-1], atol=1e-5)
    assert not given.said + later.said


@pytest.mark.usefixtures("through_pytorch")
def test_encoding_is_in_full_precision_whatever_the_program_has_set(monkeypatch, timm_encoder):
    data, seen, convolve = [noise(0)], [], torch.nn.functional.conv2d
    plain, cudnn = encoded(data, timm_encoder), torch.backends.cudnn

    def takes_tf32():
        return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32

    def watched(*arguments):
        seen.append(takes_tf32())
        return convolve(*arguments)

    monkeypatch.setattr(torch.nn.functional, "conv2d", watched)
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_array_equal(encoded(data, timm_encoder).features, plain.features)
    assert set(seen) == {False}
    assert takes_tf32()  # PyTorch's default is back.


@pytest.mark.usefixtures("through_pytorch")
@pytest.mark.parametrize(
    "processor",
    [
        {"image_processor_type": "MobileViTImageProcessor", "size": {"shortest_edge": 28}},
        {"image_processor_type": "EfficientNetImageProcessor", "size": {"height": 28, "width": 28}},
    ],
    ids=["flips", "scales twice"],
)
@torch.no_grad()
def test_a_whole_picture_gets_its_processors_colours(tmp_path, processor):
    folder, path = (
        transformers_folder(tmp_path / "m"),
        picture(tmp_path / "p.png", height=28, width=28),
    )
    crop = {"crop_size": {"height": 28, "width": 28}}
    write(folder / "preprocessor_config.json", json.dumps(processor | crop))
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(
        Image.open(path), return_tensors="pt"
    )
    expected = transformers.Dinov2Model.from_pretrained(folder)(**pixels).pooler_output
    new = encoded([path], folder)
    np.testing.assert_allclose(new.features, expected, atol=1e-4)
    old = encoded([path], known=as_released(new.description, own_colours=False))
    assert np.abs(old.features - new.features).max() > 0.01
    assert "colours" in old.description.difference(new.description)
