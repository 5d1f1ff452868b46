import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import plain
import pytest
import torch
from inputs.tiny_encoders import timm_folder, transformers_folder
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import perdure
from perdure.backbones import as_it_asks, augmented, make_backbone, published
from perdure.bench import extractor
from perdure.learners.gradient import GradientLearner
from perdure.learners.neural.adapting import adapted
from perdure.methods import beside
from perdure.task import Task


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


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {
        "timm": str(timm_folder(root / "a")),
        "transformers": str(transformers_folder(root / "b")),
    }


def as_its_library_does(folder, library, picture):
    import timm
    import transformers

    if library == "timm":
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        model.reset_classifier(0)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(transform(picture)[None])
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    model = transformers.AutoModel.from_pretrained(folder)
    return model(**processor(picture, return_tensors="pt")).pooler_output


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_pretrained_backbone_gives_its_librarys_features_from_any_picture(folders, library):
    small = np.random.default_rng(0).integers(40, 216, size=(6, 8, 3), dtype=np.uint8)
    colour = Image.fromarray(small).resize((64, 48))
    folder = folders[library]
    for picture, pixels, tolerance in [
        (colour, published(folder).crop(colour), 1e-4),
        (colour, np.asarray(colour), 0.02),  # Pillow rounds to whole levels as it resizes.
        (colour.convert("L").convert("RGB"), np.asarray(colour.convert("L")), 0.02),
    ]:
        found = make_backbone(folder, pixels.shape, "frozen")(
            torch.tensor(pixels / 255).float().view(1, -1)
        )
        wanted = as_its_library_does(folder, library, picture)
        assert (found - wanted).norm() < tolerance * wanted.norm()


def noisy(rows=24):
    """Grey noise, of which one class is a little brighter."""
    y = torch.arange(rows) % 2
    noise = torch.rand(rows, 1024, generator=torch.Generator().manual_seed(rows))
    return 0.05 * y[:, None] + 0.9 * noise, y


@pytest.mark.parametrize("library", ["timm", "transformers"])
@pytest.mark.parametrize("adapt", [None, "frozen", "all"])
def test_adapt_decides_what_is_trained(folders, library, adapt):
    how = {"backbone": folders[library], "adapt": adapt, "image_shape": (32, 32)}
    learner = GradientLearner("mlp", 1024, 2, "ewc", optimizer="adam", **how)
    before = learner.trained_module().backbone.state_dict()
    for _ in range(2):
        learner.learn(Task.of(*noisy(12)))
    after = learner.trained_module().backbone.state_dict()
    moved = {"lora_" in name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {None: {False}, "frozen": set(), "all": {True}}[adapt]
    resumed, x = GradientLearner("mlp", 1024, 2, "ewc", optimizer="adam", **how), noisy(3)[0]
    resumed.load_state(learner.state())
    assert torch.equal(resumed.scores(x), learner.scores(x))


def test_an_adapter_parts_the_first_tasks_classes_and_is_the_same_for_a_seed(folders):
    def parting(backbone):
        x, y = noisy(40)
        features = backbone(x)
        means = torch.stack([features[y == label].mean(0) for label in (0, 1)])
        return (means[0] - means[1]).norm() / (features - means[y]).norm(dim=1).mean()

    folder, task = folders["transformers"], Task.of(*noisy(64))
    one, again = (adapted(folder, task, (32, 32), seed=3) for _ in range(2))
    frozen = make_backbone(folder, (32, 32), "frozen")
    assert parting(one) == parting(again) > 1.05 * parting(frozen)
    assert not any(weight.requires_grad for weight in one.parameters())


class Shifted(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.inner, self.shift = module.requires_grad_(False), nn.Parameter(torch.zeros(1024))

    def forward(self, x):
        return self.inner(x + self.shift)


@dataclass(frozen=True)
class PixelPrompt(perdure.Method):
    def wrap(self, module):
        return Shifted(module)


@pytest.mark.parametrize("has_backbone", [True, False])
def test_a_method_that_wraps_the_module_trains_what_it_adds(folders, has_backbone):
    how = {"backbone": folders["transformers"], "adapt": "frozen"} if has_backbone else {}
    learner = GradientLearner("mlp", 1024, 2, PixelPrompt(), image_shape=(32, 32), **how)
    plain_module, (x, y) = learner.trained_module(), noisy()
    plain.train(plain_module, [(x[:10], y[:10])], 0.01)
    learner.learn(Task.of(x[:10], y[:10]))
    assert learner.settings.seeds_per_stack(learner.problem) == 1
    assert list(learner.network.parameters) == ["shift"]
    assert plain_module.shift.any()
    torch.testing.assert_close(
        learner.trained_module().shift, plain_module.shift, rtol=1e-3, atol=1e-10
    )


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"backbone": "convnet", "adapt": "all"}, "needs a pretrained backbone"),
        ({"adapt": "all"}, "with a backbone"),
        ({"backbone": "resnet18", "adapt": "some"}, "frozen or all"),
    ],
)
def test_a_mistaken_adapt_is_explained(how, message):
    with pytest.raises(perdure.PerdureError, match=message):
        GradientLearner("mlp", 64, 2, image_shape=(8, 8), **how)


def test_the_manuals_prompt_method_runs_from_its_file(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "how-to" / "extend.md").read_text("utf-8")
    (code,) = [block for block in page.split("```") if "class L2P" in block]
    (tmp_path / "prompts.py").write_text(code.removeprefix("python"))
    vit = timm_folder(tmp_path / "vit", architecture="test_vit")
    with beside(tmp_path):
        how = {"backbone": str(vit), "adapt": "frozen", "heads": "mlp", "methods": "prompts:L2P"}
        study = perdure.Experiment("split", data="digits", tasks=2, examples=20, seeds=1, **how)
        trained = []
        for lr in (0.5, 1e-9):
            (result,) = perdure.run(replace(study, lr=lr), jobs=1, keep="modules")
            trained.append(result.modules[0].state_dict())
    sys.modules.pop("prompts")
    moved = {name for name, one in trained[0].items() if not torch.allclose(one, trained[1][name])}
    assert {name.partition(".")[0] for name in moved} == {"keys", "prompts", "head"}
