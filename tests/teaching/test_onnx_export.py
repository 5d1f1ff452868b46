import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import perdure as package
from perdure.estimator import ContinualClassifier
from teaching.lessons import WIDTH, blobs

LABELS = ["zebra", "ant", "dropped", "caterpillar"]


@pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")
@pytest.mark.parametrize(
    ("head", "method", "features"),
    [
        ("exact", "naive", 64),
        ("exact", "naive", 5),
        ("ncm", "naive", 64),
        ("res+bn+ebm", "gem", 5),
        ("mhc:0.1+lwn", "er", 64),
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
