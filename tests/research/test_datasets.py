"""A user's own arrays, as they really come."""

import hashlib
import pickle

import numpy as np
import pytest
import torch

import perdure
from perdure import Dataset, PerdureError
from perdure.bench.data.dataset import joined
from research.samples import blob_dataset

BLOBS = blob_dataset(classes=4)
BYTES = np.random.default_rng(0).integers(256, size=(12, 6, 5, 3), dtype=np.uint8)
Y = np.arange(12) % 3


def figures(dataset):
    experiment = perdure.Experiment("split", "class", data=dataset, heads="mlp", seeds=2, hidden=8)
    return perdure.run(experiment, jobs=1)[0]


@pytest.mark.parametrize(
    "labels", [[-1, 0, 1, 2], [1, 2, 3, 4], [5, 70, 900, 10**9], list("abcd"), [0.5, 1.0, 2.5, 3.0]]
)
def test_any_labels_give_the_figures_of_labels_from_zero(labels):
    y_train, y_test = (np.array(labels)[y].tolist() for y in (BLOBS.y_train, BLOBS.y_test))
    result = figures(Dataset("own", BLOBS.x_train, y_train, BLOBS.x_test, y_test))
    plain = figures(BLOBS)
    np.testing.assert_array_equal(result.accuracy, plain.accuracy)
    expected = [float(labels[n]) if labels[0] != "a" else labels[n] for n in plain.class_order[1]]
    assert [type(expected[0])(label) for label in result.class_order[1]] == expected


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: torch.tensor(x).permute(0, 3, 1, 2),
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.float32) / 255,
    ],
)
def test_pictures_in_any_form_are_the_same_data(form):
    floats = (BYTES.astype(np.float32) / 255).reshape(12, -1)
    flat = Dataset("flat", floats, Y, floats, Y, (6, 5, 3))
    shaped = Dataset("shaped", form(BYTES), torch.tensor(Y), form(BYTES), Y[:, None])
    assert (shaped.fingerprint, shaped.image_shape) == (flat.fingerprint, (6, 5, 3))
    np.testing.assert_array_equal(figures(shaped).accuracy, figures(flat).accuracy)
    np.testing.assert_array_equal(shaped.x_train, floats)


def test_one_channel_and_flat_bytes_are_read_as_pixels():
    grey = BYTES[..., 0] | 1
    shaped = Dataset("grey", grey[:, None], Y, grey[:, None], Y)
    flat = Dataset("flat", grey.reshape(12, -1), Y, grey.reshape(12, -1), Y)
    assert (shaped.image_shape, grey.max()) == ((6, 5), 255)
    np.testing.assert_array_equal(flat.x_train, shaped.x_train)


def test_pictures_stay_bytes_through_a_run():
    dataset = Dataset("bytes", BYTES, Y, BYTES, Y)
    figures(dataset)
    for one in (dataset, dataset.for_validation(0.3), dataset.padded(1)):
        assert pickle.loads(pickle.dumps(one)).stored("train").dtype == np.uint8


def test_the_fingerprint_is_that_of_format_1():
    x, y = BLOBS.x_train.astype(np.float64), BLOBS.y_train.astype(np.int32)
    content = repr((x.shape, None)).encode() + (x.tobytes() + y.tobytes()) * 2
    assert Dataset("old", x, y, x, y).fingerprint == hashlib.sha256(content).hexdigest()[:16]


def test_padding_is_black_and_counts_in_the_statistics():
    padded = Dataset("bytes", BYTES, Y, BYTES, Y).padded(2)
    expected = np.pad(BYTES / 255, ((0, 0), (2, 2), (2, 2), (0, 0)))
    assert padded.image_shape == (10, 9, 3)
    assert padded.pixel_statistics == pytest.approx((expected.mean(), expected.std()))
    np.testing.assert_allclose(padded.x_test, expected.reshape(12, -1), atol=1e-7)


def test_joined_data_sets_match_classes_by_label_and_validate_by_domain():
    both = joined([Dataset("a", BYTES, Y + 1, BYTES, Y + 1), Dataset("b", BYTES, Y, BYTES, Y)])
    assert np.array(both.classes)[both.y_train].tolist() == [*(Y + 1), *Y]
    held = both.for_validation(0.25)
    assert held.domains == ((9, 3), (9, 3))
    assert sorted(held.y_test[held.span("test", 1)]) == [0, 1, 2]
    with pytest.raises(PerdureError, match="one network cannot read both"):
        joined([both, BLOBS])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_train": Y[:5]}, "12 rows in x_train"),
        ({"y_test": Y + 1}, "test classes with no training rows: 3"),
        ({"y_train": np.where(Y, Y, np.nan)}, "has no label"),
        ({"y_train": [None, *Y[1:]]}, "labels that are missing"),
        ({"x_test": BYTES[:, :4]}, "for testing"),
        ({"x_test": BYTES * np.nan}, "not a finite number"),
        ({"x_train": np.array(["a"] * 12)}, "not rows of numbers"),
    ],
)
def test_arrays_that_do_not_fit_are_explained(change, message):
    with pytest.raises(PerdureError, match=message):
        Dataset("own", **{"x_train": BYTES, "y_train": Y, "x_test": BYTES, "y_test": Y} | change)
