import pytest
from inputs.tiny_encoders import text_folder, transformers_folder

from service.serving import numbers_model


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    return text_folder(tmp_path_factory.mktemp("text encoder"))


@pytest.fixture(scope="session")
def picture_encoder(tmp_path_factory):
    return transformers_folder(tmp_path_factory.mktemp("picture encoder"))


@pytest.fixture
def path(tmp_path):
    """Where a model may go, in a folder of its own."""
    return tmp_path / "models" / "m.perdure"


@pytest.fixture
def numbers(path):
    return numbers_model(path)
