"""The folder for downloads and cached features."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """`$PERDURE_CACHE`, or the user's cache folder. It may not exist yet."""
    chosen = os.environ.get("PERDURE_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("perdure")
