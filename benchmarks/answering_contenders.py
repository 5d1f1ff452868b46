"""One contender of `answering.py`, in a process of its own. It prints its figures as JSON.

Each imports only its own libraries, since adaptive-classifier's environment has no perdure.
"""

import csv
import json
import os
import pickle
import random
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLES, LESSONS, ANSWERS, FILE_ROWS = 20, 7, 200, 1_000


def read(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def lessons_and_rest(folder):
    """Seven lessons of new intents with 20 examples each, and the other training questions."""
    rows = read(Path(folder, "train.csv"))
    random.Random(0).shuffle(rows)
    chosen, rest = {}, []
    for row in rows:
        examples = chosen.setdefault(row[1], [])
        (examples if len(examples) < EXAMPLES else rest).append(row)
    groups = [list(chosen.values())[at::LESSONS] for at in range(LESSONS)]
    return [[row for examples in group for row in examples] for group in groups], rest


def milliseconds(work, *arguments):
    """The processor's time, which on one thread is the clock's less what others took."""
    started = time.process_time()
    work(*arguments)
    return 1000 * (time.process_time() - started)


def size_of(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


class Perdure:
    corrections = 100

    def start(self, work):
        from perdure import Model

        self.model = Model()

    def learn(self, texts, labels):
        self.model.learn(texts, labels)

    def predict(self, texts):
        return self.model.predict(texts)

    read_file = predict

    def save(self, work):
        self.model.save(work / "model.perdure")
        self.model.export(work / "bundle", bundle=True)
        self.model.export(work / "int8", bundle=True, int8=True)
        return size_of(work / "model.perdure")

    def resume(self, work):
        from perdure import Model

        self.model = Model.load(work / "model.perdure")


class Runtime(Perdure):
    corrections, folder = 0, "bundle"

    def start(self, work):
        self.resume(work)

    def learn(self, texts, labels):
        """Its bundle has had the lessons."""

    def save(self, work):
        return size_of(work / self.folder)

    def resume(self, work):
        import perdure_runtime

        self.model = perdure_runtime.load(work / self.folder)


class Int8(Runtime):
    folder = "int8"


class Logistic:
    corrections = 5

    def start(self, work):
        from sentence_transformers import SentenceTransformer
        from sklearn.linear_model import LogisticRegression

        self.encoder = SentenceTransformer(ENCODER, device="cpu")
        self.head = LogisticRegression(C=100, max_iter=1_000)
        self.x, self.y = np.empty((0, 384), np.float32), []

    def learn(self, texts, labels):
        self.x, self.y = np.vstack([self.x, self.encoder.encode(texts)]), self.y + labels
        self.head.fit(self.x, self.y)

    def predict(self, texts):
        return self.head.predict(self.encoder.encode(texts)).tolist()

    def read_file(self, texts):
        """sentence-transformers alone, with no classifier."""
        self.encoder.encode(texts)

    def save(self, work):
        return (work / "logistic").write_bytes(pickle.dumps((self.head, self.x, self.y)))

    def resume(self, work):
        self.start(work)
        self.head, self.x, self.y = pickle.loads((work / "logistic").read_bytes())


class Adaptive:
    corrections, use_onnx, read_file = 3, False, None

    def start(self, work):
        from adaptive_classifier import AdaptiveClassifier

        self.model = AdaptiveClassifier(ENCODER, device="cpu", use_onnx=self.use_onnx)
        assert self.model.use_onnx == self.use_onnx, "It fell back to PyTorch."

    def learn(self, texts, labels):
        self.model.add_examples(texts, labels)

    def predict(self, texts):
        return [self.model.predict(text)[0][0] for text in texts]

    def save(self, work):
        # Its own file keeps a few examples of each class, so the timing goes on from a pickle.
        left_out = ("model", "tokenizer", "use_onnx")
        state = {k: v for k, v in self.model.__getstate__().items() if k not in left_out}
        (work / "adaptive-state").write_bytes(pickle.dumps(state))
        self.model.save(str(work / "adaptive"), include_onnx=False)
        return size_of(work / "adaptive")

    def resume(self, work):
        Adaptive.start(self, work)
        vars(self.model).update(pickle.loads((work / "adaptive-state").read_bytes()))


class AdaptiveOnnx(Adaptive):
    """What `Adaptive` was taught, with the encoder in ONNX Runtime."""

    use_onnx = True

    def start(self, work):
        self.resume(work)

    def learn(self, texts, labels):
        if len(texts) == 1:  # The lessons are in the state already.
            super().learn(texts, labels)

    def save(self, work):
        self.model.save(str(work / "adaptive-onnx"), quantize_onnx=False)
        return size_of(work / "adaptive-onnx")

    def resume(self, work):
        import onnxruntime

        usual = onnxruntime.InferenceSession.__init__

        def on_one_thread(session, path, sess_options=None, *others, **keywords):
            options = sess_options or onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1  # It does not read OMP_NUM_THREADS.
            usual(session, path, options, *others, **keywords)

        onnxruntime.InferenceSession.__init__ = on_one_thread
        super().resume(work)


CONTENDERS = {
    "perdure": Perdure,
    "perdure-runtime": Runtime,
    "perdure-runtime, int8": Int8,
    "logistic regression": Logistic,
    "adaptive-classifier": Adaptive,
    "adaptive-classifier, ONNX": AdaptiveOnnx,
}


def taught(contender, data, work):
    contender.start(work)
    for lesson in lessons_and_rest(data)[0]:
        contender.learn(*map(list, zip(*lesson, strict=True)))
    texts, labels = zip(*read(data / "test.csv"), strict=True)
    accuracy = 100 * np.mean(np.array(contender.predict(list(texts))) == labels)
    return {"accuracy": accuracy, "file": contender.save(work) / 1e6}


def timed(contender, data, work):
    contender.resume(work)
    rest = lessons_and_rest(data)[1]
    answers = [milliseconds(contender.predict, [text]) for text, _ in rest[-ANSWERS:]]

    texts = [text for text, _ in rest[-FILE_ROWS:]]
    in_file = milliseconds(contender.read_file, texts) if contender.read_file else np.nan

    def correct(text, label):
        contender.learn([text], [label])
        contender.predict([text])

    corrections = [milliseconds(correct, *row) for row in rest[: contender.corrections]]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "answer": statistics.median(answers),
        "in file": in_file / len(texts),
        "correction": statistics.median(corrections) if corrections else np.nan,
        "memory": peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
    }


if __name__ == "__main__":
    assert os.environ["OMP_NUM_THREADS"] == "1"
    name, step, data, work = sys.argv[1:]
    figures = {"teach": taught, "time": timed}[step](CONTENDERS[name](), Path(data), Path(work))
    print(json.dumps(figures))
