"""A text model of the sentence-transformers library, made ready to run through PyTorch."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perdure.encoders.architectures import unknown_token
from perdure.encoders.base import TextEncoder
from perdure.encoders.files import EncoderFiles
from perdure.encoders.pytorch import DATA_ONLY, as_onnx, full_precision, with_every_weight
from perdure.errors import PerdureError
from perdure_runtime.features import TextReader


def build(files: EncoderFiles, device: str) -> TextEncoder:
    from sentence_transformers import SentenceTransformer

    if not files.matching(("tokenizer.json", "vocab.*", "*.model")):
        raise PerdureError(f"{files.name} is not a text encoder: it has no tokeniser.")
    model = SentenceTransformer(
        str(files.folder), device=device, model_kwargs={"use_safetensors": True}, **DATA_ONLY
    )
    first, *later = model.float().eval()
    if is_static := type(first).__name__ == "StaticEmbedding":
        tokeniser = copy.deepcopy(model.tokenizer)
        tokeniser.post_processor = None
    else:  # The library does not pass on which weights it missed, so ask again.
        network, stages = first.auto_model, files.read("modules.json")
        folder = files.folder / (stages[0]["path"] if stages else "")
        with_every_weight(type(network), folder, files.name, config=network.config)
        # A few tokenisers are written in Python, and have no such twin.
        if tokeniser := copy.deepcopy(getattr(model.tokenizer, "backend_tokenizer", None)):
            side = model.tokenizer.truncation_side
            tokeniser.enable_truncation(int(model.max_seq_length), direction=side)
    if tokeniser:
        tokeniser.no_padding()
    prompt = model.prompts.get(model.default_prompt_name) or ""
    model.default_prompt_name = None

    def run(texts: Sequence[str], prompt: str) -> np.ndarray:
        with full_precision(device):
            found = model.encode(list(texts), prompt=prompt or None, show_progress_bar=False)
        return np.asarray(found, np.float32)

    def features(ids: Tensor, mask: Tensor) -> Any:
        if is_static:
            total = (first.embedding.weight[ids] * mask[..., None]).sum(1)
            found = {"sentence_embedding": total / mask.sum(1, keepdim=True).clamp(min=1)}
        else:
            hidden = first.auto_model(input_ids=ids, attention_mask=mask)[0]
            found = {"token_embeddings": hidden, "attention_mask": mask}
        for stage in later:
            found = stage(found)
        return found["sentence_embedding"][:, :width]  # `truncate_dim` is no stage.

    def write(folder: Path) -> None:
        tokeniser.save(str(folder / "tokenizer.json"), pretty=False)
        mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
        examples = {"input_ids": mask.clone(), "attention_mask": mask}
        graph = as_onnx(features, model, examples, ["features"], ("rows", "tokens"))
        (folder / "encoder.onnx").write_bytes(graph.SerializeToString())

    width, read = run(["a"], prompt).shape[1], TextReader(run, tokeniser, prompt)
    unknown_id = tokeniser and unknown_token(tokeniser)
    return TextEncoder(files.identity({}, None), width, read, write, unknown_id)
