"""Features on disk, keyed by the input's content and the encoder's weights and preprocessing."""

import hashlib
import json
import sqlite3
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager

import numpy as np

from perdure.data.cache import cache_folder
from perdure.data.description import EncoderIdentity
from perdure.errors import PerdureError, PerdureWarning

MAX_BYTES = 2 << 30
"""The features that are kept for one encoder. Past this, the oldest make room."""

_TEXT_VERSION, _PICTURE_VERSION = 1, 3
"""Raise one when a change to decoding or pooling changes the features."""

_PATIENCE_SECONDS = 60
_TABLE = "CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, crc INTEGER, vector BLOB)"


def erase(keys: Iterable[bytes]) -> int:
    """Remove the features of these `input_key`s, whichever encoder made them, and count them.

    The files are then rewritten, since a deleted row would stay readable in a free page.
    """
    rows, erased = [(key,) for key in keys], 0
    for path in sorted((cache_folder() / "features").glob("*.sqlite")):
        try:
            with closing(sqlite3.connect(path, timeout=_PATIENCE_SECONDS)) as database:
                database.execute("PRAGMA secure_delete = ON")
                with database:
                    database.execute(_TABLE)
                    found = database.executemany("DELETE FROM features WHERE key = ?", rows)
                if found.rowcount > 0:
                    erased += found.rowcount
                    database.execute("VACUUM")
        except sqlite3.Error as error:
            raise PerdureError(
                f"Could not erase the rows from the feature cache {path} ({error}). Delete that "
                "file, which only saves time."
            ) from error
    return erased


class FeatureCache:
    """One SQLite file for each encoder, so that a killed or a parallel run does no harm.

    A cache only saves time. One that cannot be used gives a warning, and then always misses.
    """

    def __init__(self, identity: EncoderIdentity) -> None:
        self._database: sqlite3.Connection | None = None
        version = _PICTURE_VERSION if identity.image_size else _TEXT_VERSION
        decisive = [version, identity.weights, identity.preprocessing, identity.image_size]
        choices = [identity.prompt, identity.whole, identity.patch_mean, identity.bit_depth]
        decisive += choices if choices != [None, False, False, None] else []
        decisive += ["revised"] * (identity.windows or identity.own_colours)
        name = hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:32]
        self._path = cache_folder() / "features" / f"{name}.sqlite"
        with self._or_do_without():
            # Features say much about the data behind them, so only their owner may read them.
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(
                self._path, timeout=_PATIENCE_SECONDS, check_same_thread=False
            )
            # Rows that make room for others must not linger either, where `erase` cannot find them.
            self._database.execute("PRAGMA secure_delete = ON")
            self._database.execute(_TABLE)

    def get(self, keys: Iterable[bytes]) -> dict[bytes, np.ndarray]:
        found = {}
        with self._or_do_without():
            for key in set(keys) if self._database else ():
                assert self._database
                query = "SELECT crc, vector FROM features WHERE key = ?"
                for crc, vector in self._database.execute(query, (key,)).fetchall():
                    if isinstance(vector, bytes) and zlib.crc32(key + vector) == crc:
                        found[key] = np.frombuffer(vector, "<f4")
        return found

    def put(self, features: Mapping[bytes, np.ndarray]) -> None:
        vectors = {key: row.astype("<f4").tobytes() for key, row in features.items()}
        rows = [(key, zlib.crc32(key + vector), vector) for key, vector in vectors.items()]
        with self._or_do_without():
            if self._database and rows:
                with self._database as change:
                    change.executemany("REPLACE INTO features VALUES (?, ?, ?)", rows)
                    change.execute(
                        "DELETE FROM features WHERE rowid <= (SELECT max(rowid) FROM features) - ?",
                        (MAX_BYTES // len(rows[0][2]),),
                    )

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    @contextmanager
    def _or_do_without(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self.close()
            warnings.warn(
                f"Going on without the feature cache {self._path} ({error}). Delete it if it is "
                "damaged, or set PERDURE_CACHE to a folder that can be written.",
                PerdureWarning,
                stacklevel=1,
            )
