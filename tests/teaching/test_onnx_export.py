import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import perdure as package
from perdure.errors import PerdureError
from perdure.estimator import ContinualClassifier
from teaching.lessons import WIDTH, blobs

LABELS = ["zebra", "ant", "dropped", "caterpillar"]
NEWER_EXPORTER = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs a newer exporter")


@pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")
@pytest.mark.parametrize(
    ("head", "method", "features"),
    [
        ("exact", "naive", 64),
        ("exact", "naive", 5),
        ("ncm", "naive", 64),
        pytest.param("res+bn+ebm", "gem", 5, marks=NEWER_EXPORTER),
        pytest.param("mhc:0.1+lwn", "er", 64, marks=NEWER_EXPORTER),
    ],
)
def test_onnx_runtime_gives_the_same_answers(head, method, features, perdure, tmp_path):
    model = ContinualClassifier(head, method, width=WIDTH, epochs=2)
    for label in LABELS:
        model.partial_fit(*blobs({label: 10}, features=features))
    model.drop("dropped").save("m")
    assert perdure("export", "m", "m.onnx").err == ""

    content = (tmp_path / "m.onnx").read_bytes()
    assert str(Path(package.__file__).parent).encode() not in content
    session = onnxruntime.InferenceSession(content)  # From bytes, so it can use no second file.
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == ["ant", "caterpillar", "zebra"]
    x = blobs(dict.fromkeys(LABELS, 20), 1, features, spread=1)[0].astype(np.float32)
    for rows in (x, x[:1]):
        (probabilities,) = session.run(None, {"features": rows})
        np.testing.assert_allclose(probabilities, model.predict_proba(rows), atol=1e-4)
        assert [classes[best] for best in probabilities.argmax(1)] == model.predict(rows).tolist()


@pytest.mark.parametrize(("seconds", "takes"), [(60, np.float64), (3e7, np.float32)])
def test_epoch_seconds_take_float64_only_where_float32_would_change_answers(
    tmp_path, recwarn, seconds, takes
):
    x = np.random.default_rng(0).uniform(size=(400, 2))
    y, x = (3 * x[:, 0]).astype(int), x * [seconds, 1] + [1.7e9, 0]
    model = ContinualClassifier(width=WIDTH).fit(x, y)
    model.export(tmp_path / "m.onnx")
    assert any("float64" in str(said.message) for said in recwarn) == (takes == np.float64)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (probabilities,) = session.run(None, {"features": x.astype(takes)})
    assert probabilities.argmax(1).tolist() == model.predict(x).tolist()
    assert model.score(x, y) > 0.9


def test_only_an_onnx_file_is_replaced(tmp_path):
    model = ContinualClassifier("ncm").fit(*blobs({"a": 5, "b": 5}))
    model.save(path := tmp_path / "m.onnx")
    with pytest.raises(PerdureError, match="not an ONNX file"):
        model.export(path)
    path.unlink()
    model.export(path)
    model.partial_fit(*blobs({"c": 5})).export(path)
    assert onnxruntime.InferenceSession(path).get_outputs()[0].shape == ["rows", 3]
