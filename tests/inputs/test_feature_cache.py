import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from inputs.samples import class_folders, picture, read, write
from inputs.tiny_encoders import transformers_folder
from perdure.data.cache import cache_folder
from perdure.data.options import ReadOptions
from perdure.data.rows import input_key
from perdure.encoders import feature_cache, pictures
from perdure.encoders.featuriser import open_source
from perdure_runtime.features import Graph, TextGraph


@pytest.fixture
def pets(tmp_path):
    return class_folders(tmp_path / "pets", ["cat", "dog"])


def cache_file():
    (path,) = (cache_folder() / "features").iterdir()
    return path


def test_the_same_content_is_encoded_once_under_any_name(pets, picture_encoder, encoded_pictures):
    first = read(pets, encoder=picture_encoder)
    again = read(shutil.copytree(pets, pets.with_name("copy")), encoder=picture_encoder)
    assert len(encoded_pictures) == 4
    np.testing.assert_array_equal(again.features, first.features)


def test_a_picture_replaced_under_the_same_name_misses(pets, picture_encoder, encoded_pictures):
    path = picture(pets / "dog" / "2.bmp", seed=1)
    before, status = read(pets, encoder=picture_encoder), path.stat()
    os.utime(picture(path, seed=2), ns=(status.st_atime_ns, status.st_mtime_ns))
    after = read(pets, encoder=picture_encoder)
    assert encoded_pictures[5:] == [path]
    assert (before.features == after.features).all(axis=1).tolist() == [True] * 4 + [False]


def test_other_weights_or_preprocessing_miss(tmp_path, pets, encoded_pictures):
    folder = transformers_folder(tmp_path / "model")
    read(pets, encoder=str(folder))
    read(pets, encoder=str(folder), image_size=48)
    read(pets, encoder=str(transformers_folder(folder, seed=1)))
    write(
        folder / "preprocessor_config.json",
        (folder / "preprocessor_config.json").read_text().replace("0.25", "0.5"),
    )
    read(pets, encoder=str(folder))
    assert len(encoded_pictures) == 16


def test_an_interrupted_run_resumes(tmp_path, monkeypatch, picture_encoder, encoded_pictures):
    folder = class_folders(tmp_path / "pets", ["cat"], each=5)
    monkeypatch.setitem(pictures._BATCH_PIXELS, "cpu", 2 * 28**2)
    batches, run = [], Graph.__call__

    def interrupted(graph, **inputs):
        if len(batches) == 2:
            raise KeyboardInterrupt
        batches.append(len(inputs["pixels"]))
        return run(graph, **inputs)

    with monkeypatch.context() as patch:
        patch.setattr(Graph, "__call__", interrupted)
        with pytest.raises(KeyboardInterrupt):
            read(folder, encoder=picture_encoder)
    encoded_pictures.clear()
    resumed = read(folder, encoder=picture_encoder)
    assert (batches, encoded_pictures) == ([2, 2], [folder / "cat" / "4.png"])
    monkeypatch.setenv("PERDURE_CACHE", str(tmp_path / "another cache"))
    np.testing.assert_array_equal(resumed.features, read(folder, encoder=picture_encoder).features)


def test_answering_stores_nothing(tmp_path, pets, picture_encoder, text_encoder):
    texts = write(tmp_path / "t.csv", "text\n" + "".join(f"card {n}\n" for n in range(40)))
    for data, encoder, count in ((pets, picture_encoder, 4), (texts, text_encoder, 40)):
        source = open_source(data, ReadOptions(encoder=encoder), label_use="ignored", cache=False)
        assert sum(len(source.featurise(rows)) for rows in source.rows()) == count
    assert not (cache_folder() / "features").exists()


def test_texts_are_cached_one_by_one(tmp_path, monkeypatch, text_encoder):
    def read_file(*texts):
        path = write(tmp_path / "texts.csv", "\n".join(["text", *texts]))
        return read(path, label_use="ignored", encoder=text_encoder)

    first = read_file("my card", "money")
    batches, original = [], TextGraph.__call__

    def recording(model, texts, prompt):
        batches.append(texts)
        return original(model, texts, prompt)

    monkeypatch.setattr(TextGraph, "__call__", recording)
    later = read_file("money", "lost", "my card", "lost")
    assert batches[-1] == ["lost"]
    np.testing.assert_array_equal(later.features[[2, 0]], first.features)
    np.testing.assert_array_equal(later.features[1], later.features[3])


def test_a_changed_entry_is_encoded_anew(pets, picture_encoder, encoded_pictures):
    first = read(pets, encoder=picture_encoder)
    with closing(sqlite3.connect(cache_file())) as database, database:
        database.execute("UPDATE features SET vector = zeroblob(length(vector)) WHERE rowid = 2")
    np.testing.assert_allclose(
        read(pets, encoder=picture_encoder).features, first.features, atol=1e-5
    )
    assert len(encoded_pictures) == 5


def test_an_unusable_cache_costs_only_time(tmp_path, monkeypatch, pets, picture_encoder):
    first = read(pets, encoder=picture_encoder)
    write(cache_file(), "not a database" * 100)
    damaged = read(pets, encoder=picture_encoder)
    monkeypatch.setenv("PERDURE_CACHE", str(write(tmp_path / "a file", "")))
    for got in (damaged, read(pets, encoder=picture_encoder)):
        np.testing.assert_array_equal(got.features, first.features)
        assert got.said.count("without the feature cache") == 1


def test_the_oldest_features_make_room(monkeypatch, pets, picture_encoder, encoded_pictures):
    width = open_source(pets, ReadOptions(encoder=picture_encoder)).description.n_features
    monkeypatch.setattr(feature_cache, "MAX_BYTES", 3 * 4 * width)
    read(pets, encoder=picture_encoder)
    read(pets, encoder=picture_encoder)
    assert encoded_pictures[4:] == [pets / "cat" / "0.png"]


def test_erased_features_are_gone_from_the_bytes_of_every_file(tmp_path, text_encoder):
    path = write(tmp_path / "t.csv", "text\nit\u2019s my card\nmoney\n")
    options = {"label_use": "ignored", "encoder": text_encoder}
    plain, prompted = (read(path, prompt=prompt, **options).features for prompt in (None, "the "))

    def held():
        stored = b"".join(file.read_bytes() for file in (cache_folder() / "features").iterdir())
        return [row.astype("<f4").tobytes()[:16] in stored for row in (*plain, *prompted)]

    assert held() == [True] * 4
    assert feature_cache.erase([input_key("text", " it's my card")]) == 2
    assert held() == [False, True, False, True]
