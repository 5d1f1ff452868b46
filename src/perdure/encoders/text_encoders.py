"""A text model of the sentence-transformers library, made ready to run through PyTorch."""

import copy
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perdure.encoders.base import TextEncoder, Tokens
from perdure.encoders.files import EncoderFiles
from perdure.encoders.onnx_export import as_onnx
from perdure.encoders.precision import full_precision
from perdure.encoders.transformers_models import DATA_ONLY, quiet_loading, with_every_weight
from perdure.errors import PerdureError, import_extra

_TOKENISER_FILES = ("tokenizer.json", "vocab.*", "*.model")


def build(files: EncoderFiles, device: str) -> TextEncoder:
    library = import_extra("sentence_transformers", "text")
    if not files.matching(_TOKENISER_FILES):
        raise PerdureError(f"{files.name} is not a text encoder: it has no tokeniser.")
    with quiet_loading("text"):
        model = library.SentenceTransformer(
            str(files.folder), device=device, model_kwargs={"use_safetensors": True}, **DATA_ONLY
        )
        is_static = type(model[0]).__name__ == "StaticEmbedding"
        if not is_static:  # The library does not pass on which weights it missed, so ask again.
            network, stages = model[0].auto_model, files.read("modules.json")
            folder = files.folder / (stages[0]["path"] if stages else "")
            with_every_weight(type(network), folder, files.name, config=network.config)
    model.float().eval()
    max_tokens = None if is_static else int(model.max_seq_length)
    ids_of, unknown_id = _counting(model.tokenizer, is_static)

    def tokens(text: str) -> Tokens:
        ids = ids_of(text)
        kept = ids[:max_tokens]
        return Tokens(len(kept), kept.count(unknown_id), len(ids) > len(kept))

    def run(texts: Sequence[str], prompt: str) -> np.ndarray:
        with full_precision(device):
            found = model.encode(list(texts), prompt=prompt or None, show_progress_bar=False)
        return np.asarray(found, np.float32)

    own_prompt = model.prompts.get(model.default_prompt_name) or ""
    model.default_prompt_name = None
    return TextEncoder(
        files.identity({}, None),
        run(["a"], own_prompt).shape[1],
        own_prompt,
        unknown_id,
        tokens,
        run,
        lambda folder: _write(model, max_tokens, folder),
    )


def _counting(tokeniser: Any, is_static: bool) -> tuple[Callable[[str], list[Any]], int | None]:
    """A text's ids, however many, and the id of an unknown token."""
    if is_static:
        vocabulary = json.loads(tokeniser.to_str())["model"]
        unknown = vocabulary.get("unk_id", tokeniser.token_to_id(vocabulary.get("unk_token") or ""))
        return lambda text: tokeniser.encode(text, add_special_tokens=False).ids, unknown
    # A call with other settings changes a tokeniser, which fails while another thread uses it.
    uncut = copy.deepcopy(tokeniser)
    uncut("a")
    return lambda text: uncut(text, verbose=False)["input_ids"], uncut.unk_token_id


def _write(model: Any, max_tokens: int | None, folder: Path) -> None:
    first, *later = model
    if max_tokens is None:
        tokeniser = copy.deepcopy(model.tokenizer)
        tokeniser.post_processor = None
    else:
        tokeniser = copy.deepcopy(model.tokenizer.backend_tokenizer)
        tokeniser.enable_truncation(max_tokens, direction=model.tokenizer.truncation_side)
    tokeniser.no_padding()
    tokeniser.save(str(folder / "tokenizer.json"), pretty=False)

    def features(ids: Tensor, mask: Tensor) -> Any:
        if max_tokens is None:
            total = (first.embedding.weight[ids] * mask[..., None]).sum(1)
            found = {"sentence_embedding": total / mask.sum(1, keepdim=True).clamp(min=1)}
        else:
            hidden = first.auto_model(input_ids=ids, attention_mask=mask)[0]
            found = {"token_embeddings": hidden, "attention_mask": mask}
        for stage in later:
            found = stage(found)
        return found["sentence_embedding"]

    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    examples = {"input_ids": mask.clone(), "attention_mask": mask}
    graph = as_onnx(features, model, examples, ["features"], ("rows", "tokens"))
    (folder / "encoder.onnx").write_bytes(graph.SerializeToString())
