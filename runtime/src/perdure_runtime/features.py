"""The one way from typed columns to features. A model and its bundle both take it."""

import os
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from perdure_runtime.cells import category_vector, tidy

READ_CHARACTERS = 20_000
"""Of a longer text, half as many are read at each end."""

_SENTENCE_END = re.compile(r"(?<=[.!?؟।])\s+|(?<=[。！？])|(?<=[,:])[ \t\r]*\n|\n\s*\n")  # noqa: RUF001
_FULL_SENTENCE, _NEAR_END, _END_BONUS = 35, 50, 3  # Characters, characters, a weight.
# A batch is padded to its longest text, and a CPU is fastest while it stays near its caches.
_BATCH_TOKENS = 512
_TOKENS_PER_CALL = 16  # What one more call costs.


class Column(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def role(self) -> str: ...
    @property
    def width(self) -> int: ...


def featurise(
    columns: Sequence[Column],
    inputs: Sequence[Any],
    encoders: Mapping[Any, Callable[[list[Any]], np.ndarray]],
) -> np.ndarray:
    """[rows, features]: each column's in turn. An empty text and no picture give zeros.

    `encoders` has what encodes tidy texts, and pictures, under their roles. The features of one
    such column alone are float32, and all others float64.
    """
    parts = []
    for column, values in zip(columns, inputs, strict=True):
        if column.role not in encoders:
            parts.append(plain_features(column, values))
            continue
        items = [tidy(text) or None for text in values] if column.role == "text" else values
        parts.append(np.zeros((len(items), column.width), np.float32))
        if given := [row for row, item in enumerate(items) if item is not None]:
            parts[-1][given] = encoders[column.role]([items[row] for row in given])
    return parts[0] if len(parts) == 1 else np.hstack(parts, dtype=np.float64)


def plain_features(column: Column, values: Any) -> np.ndarray:
    """float64 [rows, width], for a column that needs no encoder."""
    if column.role == "number":
        return np.reshape(values, (-1, 1))
    words = [value if isinstance(value, str) else "" for value in values]
    width = column.width - (column.role == "either")
    order = {word: at for at, word in enumerate(dict.fromkeys(words))}
    vectors = np.array([category_vector(column.name, word, width) for word in order])
    vectors = vectors.reshape(-1, width)[[order[word] for word in words]]
    if column.role == "category":
        return vectors
    return np.column_stack([[np.nan if isinstance(v, str) else v for v in values], vectors])


class Graph:
    """Maps named arrays to named arrays, on the CPU. Several threads may call it at once.

    Args:
        threads: how many share one call. By default `OMP_NUM_THREADS`, or else every core.
    """

    def __init__(self, source: Path | bytes, threads: int | None = None) -> None:
        import onnxruntime

        usual = os.environ.get("OMP_NUM_THREADS", "")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or (int(usual) if usual.isdecimal() else 0)
        options.log_severity_level = 4  # What goes wrong is raised as well.
        # Idle threads would go on spinning, on the cores that the next step needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        self._outputs = [output.name for output in self._session.get_outputs()]

    def __call__(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))


class TextGraph:
    """A folder's `tokenizer.json` and `encoder.onnx`."""

    def __init__(self, folder: Path, threads: int | None = None) -> None:
        from tokenizers import Tokenizer

        self.tokeniser = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._graph = Graph(folder / "encoder.onnx", threads)

    def __call__(self, texts: Sequence[str], prompt: str) -> np.ndarray:
        """float32 [texts, width], for one text or more. Each is cut where the tokeniser cuts it."""
        tokens = [self.tokeniser.encode(prompt + text).ids for text in texts]
        order = sorted(range(len(tokens)), key=lambda row: -len(tokens[row]))
        batches, start = [], 0
        while start < len(order):
            longest = max(len(tokens[order[start]]), 1)
            rows = order[start : start + max(_BATCH_TOKENS // longest, 1)]
            # Texts that are much shorter cost less in a call of their own than padded.
            for at, row in enumerate(rows[1:], 1):
                if (longest - len(tokens[row])) * (len(rows) - at) > _TOKENS_PER_CALL:
                    rows = rows[:at]
                    break
            ids, mask = np.zeros((2, len(rows), longest), np.int64)
            for at, row in enumerate(rows):
                ids[at, : len(tokens[row])], mask[at, : len(tokens[row])] = tokens[row], 1
            batches.append(self._graph(input_ids=ids, attention_mask=mask)["features"])
            start += len(rows)
        return np.concatenate(batches)[np.argsort(order)]


@dataclass(frozen=True)
class TextReader:
    """From tidy texts of any length to features. Several threads may use it at once.

    Attributes:
        run: texts and a prompt to float32 [texts, width].
        tokeniser: one of the `tokenizers` library that cuts where `run` does.
        prompt: what is put before every text.
        windows: whether a text that would be cut is read in windows instead.
    """

    run: Callable[[Sequence[str], str], np.ndarray]
    tokeniser: Any
    prompt: str = ""
    windows: bool = False

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        windows = [self._windows(text) for text in texts]
        distinct = list(dict.fromkeys(window for own in windows for window in own))
        found = dict(zip(distinct, self.run(distinct, self.prompt), strict=True))
        return np.stack([_pooled(own, [found[window] for window in own]) for own in windows])

    def tokens(self, text: str) -> Any:
        return self.tokeniser.encode(self.prompt + text[:READ_CHARACTERS])

    def _windows(self, text: str) -> list[str]:
        """A text that fits, or else its sentences. One that repeats counts once."""
        if not self.windows or not self.tokeniser.truncation:
            return [text]
        if len(text) > READ_CHARACTERS:
            text = f"{text[: READ_CHARACTERS // 2]}\n\n{text[-READ_CHARACTERS // 2 :]}"
        elif not self.tokens(text).overflowing:
            return [text]
        # Where an encoder knows the script, a token is at least one character long.
        room = max(self.tokeniser.truncation["max_length"] - len(self.tokens("")), 1)
        sentences = (" ".join(sentence.split()) for sentence in _SENTENCE_END.split(text))
        return list(dict.fromkeys(w for one in sentences for w in textwrap.wrap(one, room)))


def _pooled(windows: Sequence[str], features: Sequence[np.ndarray]) -> np.ndarray:
    """A weighted mean of the windows' features, as long as they are on average.

    A plain mean would drown a question in its greeting. So a window counts more near either end of
    the text, less if it is very short, and less the more windows resemble it.
    """
    if len(windows) == 1:
        return features[0]
    lengths = np.maximum(np.linalg.norm(features, axis=1), 1e-12)
    directions = np.array(features) / lengths[:, None]
    crowding = np.maximum(np.maximum(directions @ directions.T, 0).sum(1), 1)
    sizes = np.array([len(window) for window in windows])
    from_end = np.minimum(sizes.cumsum() - sizes, sizes.sum() - sizes.cumsum())
    weights = (1 + _END_BONUS * np.exp(-from_end / _NEAR_END)) * np.minimum(sizes, _FULL_SENTENCE)
    mean = (weights / crowding) @ directions
    return np.asarray(mean * lengths.mean() / max(np.linalg.norm(mean), 1e-12), np.float32)
