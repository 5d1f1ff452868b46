import os

import pytest

# Tests run on every core at once, so each process keeps to one thread.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Keep downloads and cached features out of the user's own cache."""
    monkeypatch.setenv("PERDURE_CACHE", str(tmp_path_factory.mktemp("cache")))
