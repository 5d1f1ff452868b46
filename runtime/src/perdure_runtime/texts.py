"""From texts to features, through a tokeniser and an ONNX encoder."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from perdure_runtime.graphs import Graph

MAX_CHARACTERS = 1_000_000

# Phones and word processors swap in curly quotes and long dashes, which are tokens of their own.
_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
# A batch is padded to its longest text, and a CPU is fastest while it stays near its caches.
_BATCH_TOKENS = 512
_TOKENS_PER_CALL = 16  # What one more call costs.


def tidy(text: str) -> str:
    """The text as it is encoded, whichever keyboard typed it."""
    whole = text.encode(errors="ignore").decode()  # JSON that was cut may hold half an emoji.
    return unicodedata.normalize("NFC", whole).translate(_AS_TYPED).strip()


class TextGraph:
    """A folder's `tokenizer.json` and `encoder.onnx`. Several threads may use it at once."""

    def __init__(self, folder: Path, threads: int | None = None) -> None:
        from tokenizers import Tokenizer

        self.tokeniser = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._graph = Graph(folder / "encoder.onnx", threads)

    def encode(self, texts: Sequence[str], prompt: str = "") -> np.ndarray:
        """float32 [texts, width], for one tidy text or more."""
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
