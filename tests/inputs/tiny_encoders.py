"""Randomly initialised encoders of each library, small enough to build in every test run."""

import json
import string

import torch
from safetensors.torch import save_file

WORDS = ["card", "lost", "money", "transfer", "where", "is", "my", "the", "cafe"]


def timm_folder(folder, seed=0, architecture="test_resnet"):
    """A timm model as the Hub holds it, for 32 px pictures."""
    import timm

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
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def transformers_folder(folder, seed=0, kind="Dinov2Model"):
    """A transformers image model for 28 px pictures, with 16 features."""
    import transformers

    architecture = getattr(transformers, kind)
    layers = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    settings = layers | {"image_size": 28, "patch_size": 7}
    if kind == "CLIPModel":
        settings = {"vision_config": settings, "text_config": layers, "projection_dim": 16}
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


def text_folder(folder, seed=0):
    """A sentence-transformers model with 16 features, which reads 32 tokens."""
    from transformers import BertConfig, BertModel

    characters = string.ascii_lowercase + string.digits
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.punctuation]
    vocabulary += [*characters, *(f"##{character}" for character in characters)]
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=32,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        BertModel(config).save_pretrained(folder)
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
    vectors = torch.randn(len(vocabulary), 8, generator=torch.Generator().manual_seed(0))
    save_file({"embeddings": vectors}, folder / "model.safetensors")
    stages = [(".", "StaticEmbedding"), ("1_Normalize", "Normalize")]
    (folder / "modules.json").write_text(json.dumps(_modules(stages)))
    (folder / "config.json").write_text(json.dumps({"model_type": "model2vec", "normalize": True}))
    return folder


def _modules(stages):
    return [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(stages)
    ]
