import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import perdure
from perdure.backbones import as_it_asks, augmented, make_backbone
from perdure.bench import extractor


@pytest.mark.parametrize("shape", [(16, 8), (16, 8, 3)])
def test_augmentation_gives_every_shift_and_mirror_of_each_rows_own_picture(shape):
    pictures = np.random.default_rng(0).random((2, 300, 16, 8, (*shape, 1)[2]))
    generators = [np.random.default_rng(seed) for seed in (1, 2)]
    moved = augmented(torch.tensor(pictures).flatten(2), shape, generators).numpy()
    met = set()
    for before, after in zip(pictures[1], moved[1], strict=True):
        padded = np.pad(before, ((2, 2), (1, 1), (0, 0)), mode="reflect")
        crops = [padded[i : i + 16, j : j + 8] for i in range(5) for j in range(3)]
        options = [one.ravel().tolist() for crop in crops for one in (crop, crop[:, ::-1])]
        met.add(options.index(after.tolist()))
    assert len(met) == 30
    alone = augmented(torch.tensor(pictures[1:]).flatten(2), shape, [np.random.default_rng(2)])
    np.testing.assert_array_equal(alone[0], moved[1])


@pytest.mark.parametrize(
    ("name", "shape", "width"),
    [
        ("convnet", (28, 28), 3136),
        ("reduced-resnet18", (32, 32, 3), 160),
        ("test_vit", (32, 32), 64),
    ],
)
def test_a_backbone_reads_flat_rows(name, shape, width):
    backbone = make_backbone(name, shape)
    assert backbone(torch.rand(1, 3, np.prod(shape))).shape == (1, 3, width)
    assert backbone.out_features == width


def test_the_reduced_resnet_has_the_published_size():
    # Lopez-Paz and Ranzato's has 1,109,240 parameters with its 100 outputs.
    weights = sum(
        one.numel() for one in make_backbone("reduced-resnet18", (32, 32, 3)).parameters()
    )
    assert weights + 160 * 100 + 100 == 1_109_240


def test_a_timm_backbone_trains_on_a_last_batch_of_one_row():
    assert len(make_backbone("test_resnet", (32, 32))(torch.rand(1, 1024))) == 1


def test_a_module_gets_pictures_only_if_it_asks():
    module, pictures = nn.Identity(), torch.rand(2, 4, 5, 3)
    assert as_it_asks(module, (4, 5, 3)) is module
    module.takes_pictures = True
    assert torch.equal(as_it_asks(module, (4, 5, 3))(pictures.flatten(1)), pictures.movedim(3, 1))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("convnte", (8, 8), "Did you mean 'convnet'"),
        ("convnet", None, "needs pictures"),
        ("convnet", (2, 2), "cannot read pictures of 2 × 2"),
    ],
)
def test_a_backbone_that_cannot_work_is_explained(name, shape, message):
    with pytest.raises(perdure.PerdureError, match=message):
        make_backbone(name, shape)


def test_an_extractor_of_format_1_is_used_as_it_is(tmp_path, monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    pictures = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
    finished = extractor.Extractor(3).eval()
    assert {"body.0.0.weight", "body.9.second.1.bias"} <= finished.state_dict().keys()
    save_file(finished.state_dict() | {"epochs": torch.tensor(2)}, tmp_path / "saved")
    loaded = extractor.pretrain(pictures, np.arange(6) % 3, tmp_path / "saved", epochs=2)
    np.testing.assert_array_equal(*(extractor.extract(one, pictures) for one in (loaded, finished)))
