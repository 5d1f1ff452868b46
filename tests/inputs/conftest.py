import pytest

from inputs import tiny_encoders


@pytest.fixture(scope="session")
def timm_encoder(tmp_path_factory):
    return str(tiny_encoders.timm_folder(tmp_path_factory.mktemp("timm")))


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    return str(tiny_encoders.text_folder(tmp_path_factory.mktemp("text")))


@pytest.fixture
def encoded_pictures(monkeypatch):
    """Grows by one for each picture that is decoded for an encoder, which a cache hit avoids."""
    from perdure.encoders import running

    seen, original = [], running.open_picture

    def counting(picture, *others):
        seen.append(picture)
        return original(picture, *others)

    monkeypatch.setattr(running, "open_picture", counting)
    return seen
