"""Randomly initialised encoders of each library, small enough to build in every test run.

The BERT and the DINOv2 are written with NumPy, and perdure runs them without PyTorch.
"""

import json
import string

import numpy as np
from safetensors.numpy import save_file

WORDS = ["card", "lost", "money", "transfer", "where", "is", "my", "the", "cafe"]
LAYERS = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


def timm_folder(folder, seed=0, architecture="test_resnet"):
    """A timm model as the Hub holds it, for 32 px pictures."""
    import timm
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        arguments = {"img_size": 32} if "vit" in architecture else {}
        model = timm.create_model(architecture, num_classes=3, **arguments)
    published = {
        "input_size": [3, 32, 32],
        "fixed_input_size": bool(arguments),
        "interpolation": "bilinear",
        "crop_pct": 0.8,
        "mean": [0.4, 0.5, 0.6],
        "std": [0.2, 0.3, 0.25],
    }
    config = {
        "architecture": architecture,
        "num_classes": 3,
        "model_args": arguments,
        "pretrained_cfg": published,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {key: value.numpy() for key, value in model.state_dict().items()},
        folder / "model.safetensors",
    )
    return folder


def transformers_folder(folder, seed=0, kind="Dinov2Model"):
    """A transformers image model for 28 px pictures, with 16 features."""
    settings = LAYERS | {"image_size": 28, "patch_size": 7}
    if kind == "Dinov2Model":
        parts = {f"attention.attention.{part}": (16, 16) for part in ("query", "key", "value")}
        parts |= {"attention.output.dense": (16, 16), "mlp.fc1": (64, 16), "mlp.fc2": (16, 64)}
        parts |= {"norm1": (16,), "norm2": (16,)}
        others = {"embeddings.patch_embeddings.projection": (16, 3, 7, 7), "layernorm": (16,)}
        bare = {"cls_token": (1, 1, 16), "mask_token": (1, 16), "position_embeddings": (1, 17, 16)}
        bare = {f"embeddings.{name}": shape for name, shape in bare.items()}
        for layer in range(2):
            bare |= {f"encoder.layer.{layer}.layer_scale{n}.lambda1": (16,) for n in (1, 2)}
        config = settings | {"model_type": "dinov2", "layer_norm_eps": 1e-6}
        _save_transformer(folder, seed, config, parts, others, bare)
    else:
        import torch
        import transformers

        architecture = getattr(transformers, kind)
        if kind == "CLIPModel":
            settings = {"vision_config": settings, "text_config": LAYERS, "projection_dim": 16}
        if kind == "SiglipVisionModel":
            settings["vision_use_head"] = False
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            architecture(architecture.config_class(**settings)).save_pretrained(folder)
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 32},
        "crop_size": {"height": 28, "width": 28},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2, 0.3, 0.25],
        "resample": 3,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def text_folder(folder, seed=0, words=WORDS):
    """A sentence-transformers model with 16 features, which reads 32 tokens."""
    characters = string.ascii_lowercase + string.digits
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *string.punctuation]
    vocabulary += [*characters, *(f"##{character}" for character in characters)]
    config = LAYERS | {"model_type": "bert", "layer_norm_eps": 1e-12}
    config |= {"vocab_size": len(vocabulary), "max_position_embeddings": 32}
    parts = {f"attention.self.{part}": (16, 16) for part in ("query", "key", "value")}
    parts |= {"attention.output.dense": (16, 16), "attention.output.LayerNorm": (16,)}
    parts |= {"intermediate.dense": (32, 16), "output.dense": (16, 32), "output.LayerNorm": (16,)}
    tables = {"word": len(vocabulary), "position": 32, "token_type": 2}
    bare = {f"embeddings.{name}_embeddings.weight": (rows, 16) for name, rows in tables.items()}
    _save_transformer(folder, seed, config, parts, {"embeddings.LayerNorm": (16,)}, bare)
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    stages = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    settings = {
        "modules.json": _modules(stages),
        "sentence_bert_config.json": {"max_seq_length": 32},
        "1_Pooling/config.json": {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True},
    }
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in settings.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def static_folder(folder):
    """Static embeddings as model2vec saves them, with 8 features."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: at for at, word in enumerate(["[UNK]", "[CLS]", *WORDS])}
    tokeniser = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokeniser.pre_tokenizer = pre_tokenizers.Whitespace()
    tokeniser.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 1)])
    folder.mkdir(parents=True, exist_ok=True)
    tokeniser.save(str(folder / "tokenizer.json"))
    vectors = np.random.default_rng(0).standard_normal((len(vocabulary), 8), np.float32)
    save_file({"embeddings": vectors}, folder / "model.safetensors")
    stages = [(".", "StaticEmbedding"), ("1_Normalize", "Normalize")]
    (folder / "modules.json").write_text(json.dumps(_modules(stages)))
    (folder / "config.json").write_text(json.dumps({"model_type": "model2vec", "normalize": True}))
    return folder


def _save_transformer(folder, seed, config, parts, others, bare):
    """Each layer's `parts`, and the `others`, have a weight and a bias. `bare` are one tensor."""
    random = np.random.default_rng(seed)
    shapes = {f"encoder.layer.{at}.{name}": one for at in range(2) for name, one in parts.items()}
    weights = {name: random.normal(size=shape) for name, shape in bare.items()}
    for name, shape in (shapes | others).items():
        spread = 0.1 if len(shape) == 1 else 0.5 / np.sqrt(np.prod(shape[1:]))
        weights[f"{name}.weight"] = random.normal(len(shape) == 1, spread, shape)
        weights[f"{name}.bias"] = random.normal(0, 0.1, shape[0])
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {key: value.astype("f4") for key, value in weights.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))


def _modules(stages):
    return [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(stages)
    ]
