"""A text model of the sentence-transformers library, made ready to run."""

from collections.abc import Sequence

import numpy as np

from perdure.errors import PerdureError, import_extra
from perdure.inputs.encoders.base import TextEncoder
from perdure.inputs.encoders.files import EncoderFiles
from perdure.inputs.encoders.transformers_models import DATA_ONLY, quiet_loading

_TOKENISER_FILES = ("tokenizer.json", "vocab.*", "*.model")


def build(files: EncoderFiles, device: str) -> TextEncoder:
    library = import_extra("sentence_transformers", "text")
    if not files.matching(_TOKENISER_FILES):
        raise PerdureError(f"{files.name} is not a text encoder: it has no tokeniser.")
    with quiet_loading("text"):
        model = library.SentenceTransformer(
            str(files.folder), device=device, model_kwargs={"use_safetensors": True}, **DATA_ONLY
        )
    model.float().eval()
    max_tokens = int(model.max_seq_length)

    def encode(texts: Sequence[str]) -> np.ndarray:
        return np.asarray(model.encode(list(texts), show_progress_bar=False), np.float32)

    def is_too_long(text: str) -> bool:
        # A token covers a byte at least, so most texts need no counting.
        could_be = len(text.encode()) > max_tokens // 2
        return could_be and len(model.tokenizer(text, verbose=False)["input_ids"]) > max_tokens

    width = encode(["a"]).shape[1]
    return TextEncoder(files.identity({}, None), width, max_tokens, is_too_long, encode)
