"""Encoders give what their own libraries give, and a model notices when they change."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from inputs.samples import picture, read, write
from inputs.tiny_encoders import text_folder, timm_folder, transformers_folder
from perdure.data.cache import cache_folder
from perdure.encoders import loading
from perdure.encoders.picture_models import picture_module
from perdure.errors import PerdureError

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.25])


@pytest.fixture
def paths(tmp_path):
    return [picture(tmp_path / f"{at}.png", at, height=50, width=100) for at in range(3)]


def encoded(paths, encoder=None, **options):
    return read(paths, label_use="ignored", encoder=encoder and str(encoder), **options)


def by_hand(paths, short_side, crop, resample):
    """Resize, crop the middle and normalise, for pictures twice as wide as they are high."""
    left, top = short_side - crop // 2, (short_side - crop) // 2
    resized = [Image.open(path).resize((2 * short_side, short_side), resample) for path in paths]
    pixels = np.array(resized)[:, top : top + crop, left : left + crop] / 255
    return torch.tensor((pixels - MEAN) / STD, dtype=torch.float32).permute(0, 3, 1, 2)


@pytest.mark.usefixtures("through_pytorch")
@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
@torch.no_grad()
def test_a_timm_model_gets_its_own_preprocessing(tmp_path, paths, architecture):
    folder = timm_folder(tmp_path / "model", architecture=architecture)
    arguments = json.loads((folder / "config.json").read_text())["model_args"]
    model = timm.create_model(architecture, num_classes=0, **arguments).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    expected = model(by_hand(paths, 40, 32, Image.BILINEAR))
    np.testing.assert_allclose(encoded(paths, folder, crop=True).features, expected, atol=1e-4)


@pytest.mark.usefixtures("through_pytorch")
@pytest.mark.parametrize(
    ("kind", "pooled"),
    [
        ("Dinov2Model", lambda model, x: model(x).pooler_output),
        # This one is saved without a pooler, so the library would make up a random one.
        ("ViTForImageClassification", lambda model, x: model.vit(x).last_hidden_state[:, 0]),
        ("CLIPModel", lambda model, x: model.visual_projection(model.vision_model(x)[1])),
    ],
)
@torch.no_grad()
def test_a_transformers_model_gets_its_own_preprocessing(tmp_path, paths, kind, pooled):
    folder = transformers_folder(tmp_path / "model", kind=kind)
    model = getattr(transformers, kind).from_pretrained(folder).eval()
    expected = pooled(model, by_hand(paths, 32, 28, Image.BICUBIC))
    np.testing.assert_allclose(encoded(paths, folder, crop=True).features, expected, atol=1e-4)


@torch.no_grad()
def test_dinov2_without_pytorch_is_the_librarys(paths, picture_encoder, monkeypatch):
    model = transformers.Dinov2Model.from_pretrained(picture_encoder)
    found = encoded(paths, picture_encoder, crop=True)
    expected = model(by_hand(paths, 32, 28, Image.BICUBIC)).pooler_output
    np.testing.assert_allclose(found.features, expected, atol=1e-4)
    sized = [encoded(paths, picture_encoder, image_size=n, crop=True) for n in (28, 17, 45)]
    monkeypatch.setenv("PERDURE_ONNX", "0")
    monkeypatch.setenv("PERDURE_CACHE", str(paths[0].with_name("another cache")))
    for own in sized:
        theirs = encoded(
            paths, picture_encoder, image_size=own.description.encoder.image_size, crop=True
        )
        assert theirs.description == own.description
        np.testing.assert_allclose(own.features, theirs.features, atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "1_Pooling/config.json": {
                "pooling_mode_mean_tokens": False,
                "pooling_mode_cls_token": True,
            }
        },
        {"tokenizer_config.json": {"do_lower_case": False}, "modules.json": slice(2)},
        {"sentence_bert_config.json": {"max_seq_length": 9}},
        {
            "config_sentence_transformers.json": {
                "prompts": {"query": "where is "},
                "default_prompt_name": "query",
                "truncate_dim": 5,
            }
        },
    ],
    ids=["plain", "cls", "cased", "short", "prompted and truncated"],
)
def test_bert_without_pytorch_is_the_librarys(tmp_path, monkeypatch, changes):
    from sentence_transformers import SentenceTransformer

    folder = text_folder(tmp_path / "model")
    for name, change in changes.items():
        before = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        after = before[change] if isinstance(change, slice) else before | change
        write(folder / name, json.dumps(after))
    texts = [
        "a",
        "Where is MY caf\u00e9?",
        "card " * 40 + "money",
        "lost [SEP] \u2615 \u4e2d\u6587",
    ]
    expected = SentenceTransformer(str(folder)).encode(texts)
    with monkeypatch.context() as patch:
        patch.setattr("perdure.encoders.copies._original", None)
        own = loading.load_text_encoder(str(folder))
    monkeypatch.setenv("PERDURE_ONNX", "0")
    theirs = loading.load_text_encoder(str(folder))
    assert (own.identity, own.width, own.unknown_id) == (theirs.identity, expected.shape[1], 1)
    for encoder in (own, theirs):
        np.testing.assert_allclose(
            encoder.read.run(texts, encoder.read.prompt), expected, atol=1e-5
        )
    np.testing.assert_allclose(own.read(texts), theirs.read(texts), atol=1e-5)


@torch.no_grad()
def test_a_chosen_size_leaves_pictures_of_that_size_whole(tmp_path):
    folder = transformers_folder(tmp_path / "model")
    path = picture(tmp_path / "p.png", height=42, width=42)
    pixels = torch.tensor((np.array(Image.open(path)) / 255 - MEAN) / STD).float().permute(2, 0, 1)
    expected = transformers.Dinov2Model.from_pretrained(folder)(pixels[None]).pooler_output
    np.testing.assert_allclose(encoded([path], folder, image_size=42).features, expected, atol=1e-4)


@pytest.mark.usefixtures("through_pytorch")
@pytest.mark.parametrize("size", [None, 48])
@pytest.mark.parametrize(
    "make",
    [
        timm_folder,
        lambda folder: timm_folder(folder, architecture="test_vit"),
        lambda folder: transformers_folder(folder, kind="ViTForImageClassification"),
    ],
)
def test_a_model_remembers_its_encoder_and_size(tmp_path, monkeypatch, paths, make, size):
    first = encoded(paths, make(tmp_path / "model"), image_size=size)
    monkeypatch.setenv("PERDURE_CACHE", str(tmp_path / "another cache"))
    loading.forget()
    later = encoded(paths, known=first.description)
    assert later.description == first.description
    np.testing.assert_array_equal(later.features, first.features)
    with pytest.raises(PerdureError, match="image sizes differ"):
        encoded(paths, known=first.description, image_size=64)


@torch.no_grad()
def test_a_released_model_cuts_long_texts_and_says_so(tmp_path, text_encoder):
    texts = ["my card", " ", "card " * 30, "card " * 30 + "money", "where is the money"]
    path = write(tmp_path / "t.csv", "text,label\n" + "".join(f"{t},{len(t)}\n" for t in texts))
    new = read(path, encoder=text_encoder).description
    got = read(path, known=replace(new, encoder=replace(new.encoder, windows=False)))
    assert "long texts cut" in str(got.description)
    assert "cuts long texts" in got.description.difference(new)
    tokeniser = transformers.AutoTokenizer.from_pretrained(text_encoder)
    model = transformers.AutoModel.from_pretrained(text_encoder)
    for features, text in zip(got.features, filter(str.strip, texts), strict=True):
        tokens = tokeniser(text, truncation=True, max_length=32, return_tensors="pt")
        mean = model(**tokens).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(features, mean / mean.norm(), atol=1e-5)
    assert (got.usable, got.labels) == ([True, False, True, True, True], ["7", "150", "155", "18"])
    assert "Skipped empty texts (1): row 3." in got.said
    assert "Cut texts to the encoder's 32 tokens; after `perdure upgrade` they" in got.said
    assert "read whole (1): row 5." in got.said


def test_other_weights_or_settings_under_the_same_name_are_refused(tmp_path, paths):
    folder = transformers_folder(tmp_path / "model")
    known = encoded(paths, folder).description
    transformers_folder(folder, seed=1)
    loading.forget()
    with pytest.raises(PerdureError, match="other weights under the same name"):
        encoded(paths, known=known)
    config = transformers_folder(folder) / "preprocessor_config.json"
    config.write_text(config.read_text().replace("0.25", "0.5"))
    with pytest.raises(PerdureError, match="other preprocessing"):
        encoded(paths, known=known)


def test_a_moved_encoder_is_accepted_at_its_new_place(tmp_path, paths):
    first = encoded(paths, transformers_folder(tmp_path / "old"))
    loading.forget()
    write((tmp_path / "old").rename(tmp_path / "new") / "notes.json", "{}")
    with pytest.raises(PerdureError, match="If it has moved, give its place with --encoder"):
        encoded(paths, known=first.description)
    later = encoded(paths, tmp_path / "new", known=first.description)
    np.testing.assert_array_equal(later.features, first.features)


def start_afresh():
    loading.forget()
    shutil.rmtree(cache_folder())


def hub_error(kind):
    """Their arguments differ from one version of the client to the next."""
    error = getattr(huggingface_hub.utils, kind)
    return error.__new__(error)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub's client. Its main branch is the last of `commits`."""

    class Hub:
        def __init__(self):
            self.commits, self.names, self.is_refused = ["a" * 40], [], False

        def download(self, name, revision, allow_patterns, local_files_only=False):
            if self.is_refused and not local_files_only:
                raise OSError("the proxy refused")
            self.names.append(name)
            commit = revision or self.commits[-1]
            if commit not in self.commits:
                raise hub_error("RevisionNotFoundError")
            remote = transformers_folder(tmp_path / "remote", seed=self.commits.index(commit))
            offered = ["config.json", "model.safetensors", "modeling.py", "pytorch_model.bin"]
            offered.append("preprocessor_config.json")
            (local := tmp_path / commit).mkdir(exist_ok=True)
            for file in huggingface_hub.utils.filter_repo_objects(
                offered, allow_patterns=allow_patterns
            ):
                shutil.copy(remote / file, local)  # Fails if code or pickle is asked for.
            return str(local)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", (stand_in := Hub()).download)
    loading.forget()
    yield stand_in
    loading.forget()


@pytest.mark.parametrize("name", ["resnet18", "timm/resnet18", "resnet18.a1_in1k"])
def test_a_short_timm_name_is_stored_in_full(hub, paths, name):
    assert encoded(paths, name).description.encoder.name == "timm/resnet18.a1_in1k"
    assert hub.names == ["timm/resnet18.a1_in1k"]


def test_a_model_keeps_its_commit_when_the_hub_moves_on(hub, paths):
    known = encoded(paths, "someone/model").description
    hub.commits.append("b" * 40)
    start_afresh()
    assert encoded(paths, known=known).description == known
    assert encoded(paths, "someone/model", known=known).description == known
    assert known.difference(encoded(paths, "someone/model").description)
    partly_cached = replace(known.encoder, preprocessing={})
    assert known.encoder.difference(partly_cached) is None


def test_a_squashed_history_is_accepted_only_with_the_same_weights(hub, paths):
    first = encoded(paths, "someone/model")
    hub.commits = ["c" * 40]
    start_afresh()
    later = encoded(paths, known=first.description)
    assert later.description.encoder.revision == "c" * 40
    np.testing.assert_array_equal(later.features, first.features)
    hub.commits = ["c" * 40, "d" * 40]
    start_afresh()
    with pytest.raises(PerdureError, match="other weights"):
        encoded(paths, known=first.description)


def test_a_fetched_encoder_works_behind_a_proxy_that_refuses(hub, paths):
    first = encoded(paths, "someone/model")
    hub.is_refused = True
    for known in (None, first.description):
        start_afresh()
        assert encoded(paths, "someone/model", known=known).description == first.description


@pytest.mark.parametrize("kind", ["GatedRepoError", "RepositoryNotFoundError"])
def test_a_gated_or_private_encoder_says_to_log_in(monkeypatch, paths, kind):
    def refuse(*_, **__):
        raise hub_error(kind)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    loading.forget()
    with pytest.raises(PerdureError, match="log in with `hf auth login`"):
        encoded(paths)


def test_a_wrong_name_or_kind_of_encoder_is_explained(tmp_path, paths, timm_encoder, text_encoder):
    with pytest.raises(PerdureError, match="Did you mean resnet18"):
        encoded(paths, "resnte18")
    with pytest.raises(PerdureError, match="not an image encoder"):
        encoded(paths, text_encoder)
    with pytest.raises(PerdureError, match="not a text encoder"):
        encoded(["hello"], timm_encoder)
    with pytest.raises(PerdureError, match="one fixed vector"):
        encoded(paths, transformers_folder(tmp_path / "masks at random", kind="ViTMAEModel"))


def test_a_hub_that_cannot_be_reached_is_explained(monkeypatch, paths):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    loading.forget()
    with pytest.raises(PerdureError, match=r"'facebook/dinov2-small'.*no route.*a folder"):
        encoded(paths)


@pytest.mark.parametrize(
    ("make", "onnx"), [(timm_folder, "0"), (transformers_folder, "0"), (transformers_folder, "1")]
)
@pytest.mark.parametrize("damage", ["cut", "incomplete", "NaN"])
def test_damaged_weights_are_refused(tmp_path, monkeypatch, paths, make, onnx, damage):
    monkeypatch.setenv("PERDURE_ONNX", onnx)
    file = make(tmp_path / "model") / "model.safetensors"
    weights = {key: value.clone() for key, value in load_file(file).items()}
    first = next(key for key, value in weights.items() if value.ndim == 4)
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:-9])
    elif damage == "NaN":
        save_file(weights | {first: weights[first] * torch.nan}, file)
    else:
        save_file({key: value for key, value in weights.items() if key != first}, file)
    with pytest.raises(PerdureError, match=f"encoder .*{Path(file).parent.name}"):
        encoded(paths, file.parent)


@pytest.mark.usefixtures("through_pytorch")
def test_loading_leaves_the_global_generator_alone(paths, timm_encoder, text_encoder):
    loading.forget()
    before = torch.get_rng_state()
    encoded(paths, timm_encoder)
    encoded(["hello"], text_encoder)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_features_of_a_cpu(
    tmp_path, monkeypatch, paths, timm_encoder, text_encoder
):
    for data, encoder in ((paths, timm_encoder), (["my card"], text_encoder)):
        monkeypatch.setenv("PERDURE_CACHE", str(tmp_path / "gpu"))
        on_gpu = encoded(data, encoder, device="cuda")
        monkeypatch.setenv("PERDURE_CACHE", str(tmp_path / "cpu"))
        on_cpu = encoded(data, known=on_gpu.description)
        np.testing.assert_allclose(on_gpu.features, on_cpu.features, rtol=1e-2, atol=1e-2)


def test_a_trainable_copy_gives_the_encoders_features(paths, picture_encoder):
    module, preparation = picture_module(picture_encoder)
    pixels = torch.tensor(np.stack([preparation(Image.open(path)) for path in paths]))
    twin = copy.deepcopy(module).eval()
    for weight in module.parameters():
        weight.data.zero_()
    expected = encoded(paths, picture_encoder, crop=True).features
    np.testing.assert_allclose(twin(pixels).detach(), expected, atol=1e-4)
    assert twin(pixels).requires_grad
