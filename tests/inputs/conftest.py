import pytest

from inputs import tiny_encoders


@pytest.fixture(scope="session")
def timm_files(tmp_path_factory):
    return str(tiny_encoders.timm_folder(tmp_path_factory.mktemp("timm")))


@pytest.fixture
def timm_encoder(timm_files, through_pytorch):
    return timm_files


@pytest.fixture(scope="session")
def picture_encoder(tmp_path_factory):
    return str(tiny_encoders.transformers_folder(tmp_path_factory.mktemp("dinov2")))


@pytest.fixture
def through_pytorch(monkeypatch):
    """Run encoders as on a GPU. An export to ONNX takes seconds for each."""
    monkeypatch.setenv("PERDURE_ONNX", "0")


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    return str(tiny_encoders.text_folder(tmp_path_factory.mktemp("text")))


@pytest.fixture
def encoded_pictures(monkeypatch):
    """Grows by one for each picture that is decoded for an encoder, which a cache hit avoids."""
    from perdure.encoders import pictures

    seen, original = [], pictures.open_picture

    def counting(picture, **others):
        seen.append(picture)
        return original(picture, **others)

    monkeypatch.setattr(pictures, "open_picture", counting)
    return seen
