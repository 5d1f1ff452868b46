import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from inputs.samples import class_folders, picture, read, write
from inputs.tiny_encoders import timm_folder
from perdure.data.cache import cache_folder
from perdure.data.rows import ReadOptions
from perdure.encoders import feature_cache
from perdure.encoders.featuriser import open_source
from perdure.encoders.running import text_key


@pytest.fixture
def pets(tmp_path):
    return class_folders(tmp_path / "pets", ["cat", "dog"])


def cache_file():
    (path,) = (cache_folder() / "features").iterdir()
    return path


def test_the_same_content_is_encoded_once_under_any_name(pets, timm_encoder, encoded_pictures):
    first = read(pets, encoder=timm_encoder)
    again = read(shutil.copytree(pets, pets.with_name("copy")), encoder=timm_encoder)
    assert len(encoded_pictures) == 4
    np.testing.assert_array_equal(again.features, first.features)


def test_a_picture_replaced_under_the_same_name_misses(pets, timm_encoder, encoded_pictures):
    path = picture(pets / "dog" / "2.bmp", seed=1)
    before, status = read(pets, encoder=timm_encoder), path.stat()
    os.utime(picture(path, seed=2), ns=(status.st_atime_ns, status.st_mtime_ns))
    after = read(pets, encoder=timm_encoder)
    assert encoded_pictures[5:] == [path]
    assert (before.features == after.features).all(axis=1).tolist() == [True] * 4 + [False]


def test_other_weights_or_preprocessing_miss(tmp_path, pets, encoded_pictures):
    folder = timm_folder(tmp_path / "model")
    read(pets, encoder=str(folder))
    read(pets, encoder=str(folder), image_size=48)
    read(pets, encoder=str(timm_folder(folder, seed=1)))
    write(folder / "config.json", (folder / "config.json").read_text().replace("0.25", "0.5"))
    read(pets, encoder=str(folder))
    assert len(encoded_pictures) == 16


def test_an_interrupted_run_resumes(tmp_path, monkeypatch, timm_encoder, encoded_pictures):
    folder = class_folders(tmp_path / "pets", ["cat"], each=5)
    options = {"encoder": timm_encoder, "image_size": 300}  # Two pictures make a batch.
    told = []

    def interrupt(activity, done, total):
        told.append((activity, done, total))
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(open_source(folder, ReadOptions(**options), progress=interrupt).chunks())
    assert told == [("Encoding pets", done, 5) for done in (1, 2, 3)]
    encoded_pictures.clear()
    resumed = read(folder, **options)
    assert encoded_pictures.count(folder / "cat" / "4.png") == len(encoded_pictures) == 1
    monkeypatch.setenv("PERDURE_CACHE", str(tmp_path / "another cache"))
    np.testing.assert_array_equal(resumed.features, read(folder, **options).features)


def test_texts_are_cached_one_by_one(tmp_path, monkeypatch, text_encoder):
    from sentence_transformers import SentenceTransformer

    def read_file(*texts):
        path = write(tmp_path / "texts.csv", "\n".join(["text", *texts]))
        return read(path, label_use="ignored", encoder=text_encoder)

    first = read_file("my card", "money")
    batches, original = [], SentenceTransformer.encode

    def recording(model, texts, **settings):
        batches.append(texts)
        return original(model, texts, **settings)

    monkeypatch.setattr(SentenceTransformer, "encode", recording)
    later = read_file("money", "lost", "my card", "lost")
    assert batches[-1] == ["lost"]
    np.testing.assert_array_equal(later.features[[2, 0]], first.features)
    np.testing.assert_array_equal(later.features[1], later.features[3])


def test_a_changed_entry_is_encoded_anew(pets, timm_encoder, encoded_pictures):
    first = read(pets, encoder=timm_encoder)
    with closing(sqlite3.connect(cache_file())) as database, database:
        database.execute("UPDATE features SET vector = zeroblob(length(vector)) WHERE rowid = 2")
    np.testing.assert_allclose(read(pets, encoder=timm_encoder).features, first.features, atol=1e-5)
    assert len(encoded_pictures) == 5


def test_an_unusable_cache_costs_only_time(tmp_path, monkeypatch, pets, timm_encoder):
    first = read(pets, encoder=timm_encoder)
    write(cache_file(), "not a database" * 100)
    damaged = read(pets, encoder=timm_encoder)
    monkeypatch.setenv("PERDURE_CACHE", str(write(tmp_path / "a file", "")))
    for got in (damaged, read(pets, encoder=timm_encoder)):
        np.testing.assert_array_equal(got.features, first.features)
        assert got.said.count("without the feature cache") == 1


def test_the_oldest_features_make_room(monkeypatch, pets, timm_encoder, encoded_pictures):
    width = open_source(pets, ReadOptions(encoder=timm_encoder)).description.n_features
    monkeypatch.setattr(feature_cache, "MAX_BYTES", 3 * 4 * width)
    read(pets, encoder=timm_encoder)
    read(pets, encoder=timm_encoder)
    assert encoded_pictures[4:] == [pets / "cat" / "0.png"]


def test_erased_features_are_gone_from_the_bytes_of_every_file(tmp_path, text_encoder):
    path = write(tmp_path / "t.csv", "text\nit\u2019s my card\nmoney\n")
    options = {"label_use": "ignored", "encoder": text_encoder}
    plain, prompted = (read(path, prompt=prompt, **options).features for prompt in (None, "the "))

    def held():
        stored = b"".join(file.read_bytes() for file in (cache_folder() / "features").iterdir())
        return [row.astype("<f4").tobytes()[:16] in stored for row in (*plain, *prompted)]

    assert held() == [True] * 4
    assert feature_cache.erase([text_key(" it's my card")]) == 2
    assert held() == [False, True, False, True]
