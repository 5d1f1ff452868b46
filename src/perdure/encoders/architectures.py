"""ONNX graphs of BERT and DINOv2, written from the publisher's weights without PyTorch.

An encoder that has anything unknown here is left to its own library.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL.Image import Resampling
from safetensors.numpy import load_file
from tokenizers import BertWordPieceTokenizer, Tokenizer, normalizers

from perdure.data.description import Role
from perdure.encoders.base import Facts
from perdure.encoders.files import EncoderFiles
from perdure.errors import PerdureError
from perdure_runtime.pictures import Preparation

OPSET = 18
LARGE_TABLE = "encoder.data"
RESIZES = ("as published", "to a square")
_LARGE_BYTES = 1 << 26
FUSED = "com.microsoft"  # The domain of ONNX Runtime's own operators.
_POOLINGS = {"cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean"}

Value = str | np.ndarray | list[int]
"""A node's output by its name, or a constant."""
Writer = Callable[[Path], Facts]


def writer(files: EncoderFiles, role: Role, size: int | None) -> Writer | None:
    """What writes the encoder's copy into a folder, if it is of a kind that is known here."""
    return _bert(files) if role == "text" else _dinov2(files, size)


def unknown_token(tokeniser: Any) -> int | None:
    vocabulary = json.loads(tokeniser.to_str())["model"]
    found = vocabulary.get("unk_id", tokeniser.token_to_id(vocabulary.get("unk_token") or ""))
    return None if found is None else int(found)


def stated_preparation(settings: dict[str, Any], side: int, is_resized: bool) -> Preparation:
    """What the usual processors of transformers do with these settings."""
    size = settings.get("size") or {}
    short = size.get("shortest_edge")
    resize = short or size.get("height") or side
    if settings.get("crop_pct") and short:  # ConvNeXt's kind, which stretches large pictures.
        short, resize = (short, int(short / settings["crop_pct"])) if short < 384 else (None, short)
    resampling = Resampling.BICUBIC if is_resized else Resampling(settings.get("resample", 2))
    is_normalised = settings.get("do_normalize")
    return Preparation(
        side,
        "middle" if is_resized else "short side" if short else "stretch",
        side if is_resized else resize,
        resampling.name.lower(),
        "down",
        np.broadcast_to(settings["image_mean"] if is_normalised else 0.0, 3).tolist(),
        np.broadcast_to(settings["image_std"] if is_normalised else 1.0, 3).tolist(),
    )


class GraphWriter:
    """A graph in the making. The names of its values start with `mark`."""

    def __init__(self, mark: str = "") -> None:
        self.graph, self._mark = onnx.GraphProto(name="encoder"), mark

    def node(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        names, output = [], f"{self._mark}{kind}{len(self.graph.node)}"
        for at, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}.{at}")
            if not isinstance(value, str):
                constant = np.array(value, np.int64) if isinstance(value, list) else value
                self.graph.initializer.append(numpy_helper.from_array(constant, names[-1]))
        self.graph.node.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def save(self, folder: Path) -> None:
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(FUSED, 1)]
        model = helper.make_model(self.graph, opset_imports=opsets, ir_version=8)
        (folder / "encoder.onnx").write_bytes(model.SerializeToString())


class _Transformer(GraphWriter):
    """Weights are named as in the publisher's file."""

    def __init__(self, files: EncoderFiles, folder: Path) -> None:
        super().__init__()
        self.config, self._name, self._folder = files.read("config.json"), files.name, folder
        prefix = f"{self.config['model_type']}."
        stored = load_file(files.folder / "model.safetensors")
        self._weights = {
            key.removeprefix(prefix).replace(".gamma", ".weight").replace(".beta", ".bias"): value
            for key, value in stored.items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._weights:
            raise PerdureError(f"The encoder {self._name} lacks weights, such as {name!r}.")
        return self._weights[name].astype(np.float32, copy=False)

    def rows_of(self, table: np.ndarray, ids: str) -> str:
        """A large table gets a file of its own, of which only the rows in use are ever read."""
        if table.nbytes < _LARGE_BYTES:
            return self.node("Gather", table, ids)
        table.astype("<f4", copy=False).tofile(self._folder / LARGE_TABLE)
        tensor = self.graph.initializer.add(name="table", dims=table.shape)
        tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
        tensor.external_data.add(key="location", value=LARGE_TABLE)
        return self.node("Gather", "table", ids)

    def linear(self, x: str, name: str, scale: np.ndarray | int = 1) -> str:
        product = self.node("MatMul", x, self[f"{name}.weight"].T * scale)
        return self.node("Add", product, self[f"{name}.bias"] * scale)

    def feed_forward(self, x: str, up: str, down: str, scale: np.ndarray | int = 1) -> str:
        wide = self.node("MatMul", x, self[f"{up}.weight"].T)
        wide = self.node("BiasGelu", wide, self[f"{up}.bias"], domain=FUSED)
        return self.linear(wide, down, scale)

    def norm(self, x: str, name: str) -> str:
        affine = self[f"{name}.weight"], self[f"{name}.bias"]
        return self.node("LayerNormalization", x, *affine, epsilon=self.config["layer_norm_eps"])

    def attention(self, x: str, name: str, *lengths: str) -> str:
        parts = [f"{name}.{part}" for part in ("query", "key", "value")]
        weight = np.concatenate([self[f"{part}.weight"] for part in parts]).T
        bias = np.concatenate([self[f"{part}.bias"] for part in parts])
        heads = self.config["num_attention_heads"]
        return self.node("Attention", x, weight, bias, *lengths, num_heads=heads, domain=FUSED)

    def first_token(self, x: str) -> str:
        return self.node("Gather", x, np.array(0, np.int64), axis=1)

    def finish(self, features: str, kind: int, shape: list[str | int], *inputs: str) -> None:
        graph, describe = self.graph, helper.make_tensor_value_info
        graph.node.append(helper.make_node("Identity", [features], ["features"]))
        graph.input.extend(describe(name, kind, shape) for name in inputs)
        graph.output.append(describe("features", onnx.TensorProto.FLOAT, ["rows", "width"]))
        self.save(self._folder)


def _is_plain(files: EncoderFiles, **expected: object) -> bool:
    """Whether it is one file of weights that NumPy reads, with these settings where it has them."""
    config = files.read("config.json")
    return (
        config.get("model_type") == expected["model_type"]
        and "layer_norm_eps" in config
        and all(config.get(key, value) == value for key, value in expected.items())
        and "bfloat16" not in (config.get("dtype"), config.get("torch_dtype"))
        and (files.folder / "model.safetensors").is_file()
        and files.size < 1 << 30  # An ONNX file holds 2 GiB, and float16 weights double.
    )


def _bert(files: EncoderFiles) -> Writer | None:
    """A sentence encoder: BERT, mean or [CLS] pooling, and maybe a norm."""
    stages = [
        (stage["type"].rpartition(".")[2], stage["path"]) for stage in files.read("modules.json")
    ]
    pooling = files.read("1_Pooling/config.json")
    flags = [key.removeprefix("pooling_mode_") for key, value in pooling.items() if value is True]
    modes = [flag for flag in flags if flag != "include_prompt"] or [pooling.get("pooling_mode")]
    mode = _POOLINGS.get(str(modes[0])) if len(modes) == 1 else None
    usual = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
    if not (
        _is_plain(files, model_type="bert", **usual)
        and stages[:2] == [("Transformer", ""), ("Pooling", "1_Pooling")]
        and [kind for kind, _ in stages[2:]] in ([], ["Normalize"])
        and mode
        and pooling.get("include_prompt", True)
        and (tokeniser := _tokeniser(files))
    ):
        return None
    settings = files.read("config_sentence_transformers.json")

    def write(folder: Path) -> Facts:
        net = _Transformer(files, folder)
        width = net.config["hidden_size"]
        width = min(settings.get("truncate_dim") or width, width)
        x = _pooled(net, _bert_tokens(net), mode)
        x = net.node("LpNormalization", x, p=2) if stages[2:] else x
        x = net.node("Slice", x, [0], [width], [1])
        net.finish(x, onnx.TensorProto.INT64, ["rows", "tokens"], "input_ids", "attention_mask")
        tokeniser.save(str(folder / "tokenizer.json"), pretty=False)
        prompt = settings.get("prompts", {}).get(settings.get("default_prompt_name")) or ""
        return Facts(files.identity({}, None), width, prompt, unknown_token(tokeniser))

    return write


def _bert_tokens(net: _Transformer) -> str:
    places = net["embeddings.position_embeddings.weight"]
    places = places + net["embeddings.token_type_embeddings.weight"][0]
    x = net.rows_of(net["embeddings.word_embeddings.weight"], "input_ids")
    x = net.node("Add", x, net.node("Slice", places, [0], net.node("Shape", "input_ids", start=1)))
    x = net.norm(x, "embeddings.LayerNorm")  # [rows, tokens, width]
    lengths = net.node("ReduceSum", "attention_mask", [1], keepdims=0)
    lengths = net.node("Cast", lengths, to=onnx.TensorProto.INT32)
    for at in range(net.config["num_hidden_layers"]):
        layer = f"encoder.layer.{at}"
        change = net.attention(x, f"{layer}.attention.self", lengths)
        change = net.linear(change, f"{layer}.attention.output.dense")
        x = net.norm(net.node("Add", x, change), f"{layer}.attention.output.LayerNorm")
        change = net.feed_forward(x, f"{layer}.intermediate.dense", f"{layer}.output.dense")
        x = net.norm(net.node("Add", x, change), f"{layer}.output.LayerNorm")
    return x


def _pooled(net: _Transformer, x: str, mode: str) -> str:
    if mode == "cls":
        return net.first_token(x)
    mask = net.node("Cast", "attention_mask", to=onnx.TensorProto.FLOAT)
    shares = net.node("Unsqueeze", net.node("LpNormalization", mask, p=1), [2])
    return net.node("ReduceSum", net.node("Mul", x, shares), [1], keepdims=0)


def _tokeniser(files: EncoderFiles) -> Tokenizer | None:
    """The tokeniser as transformers would set it up, cutting where sentence-transformers would."""
    settings, stage = files.read("tokenizer_config.json"), files.read("sentence_bert_config.json")
    kind = settings.get("tokenizer_class", "BertTokenizer").removesuffix("Fast")
    is_known = kind in ("BertTokenizer", "PreTrainedTokenizer", "TokenizersBackend")
    has_options = any(value for key, value in stage.items() if key.endswith(("args", "_case")))
    if not is_known or has_options or settings.get("truncation_side") == "left":
        return None
    if (files.folder / "tokenizer.json").is_file():
        tokeniser = Tokenizer.from_file(str(files.folder / "tokenizer.json"))
    elif (files.folder / "vocab.txt").is_file() and not files.read("added_tokens.json"):
        tokeniser = Tokenizer.from_str(
            BertWordPieceTokenizer(str(files.folder / "vocab.txt")).to_str()
        )
    else:
        return None
    if kind == "BertTokenizer":
        tokeniser.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
    positions = files.read("config.json")["max_position_embeddings"]
    longest = stage.get("max_seq_length") or settings.get("model_max_length") or positions
    tokeniser.no_padding()
    tokeniser.enable_truncation(int(min(longest, positions)))
    return tokeniser


def _dinov2(files: EncoderFiles, size: int | None) -> Writer | None:
    usual = {"hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False, "num_channels": 3}
    steps = dict.fromkeys(["do_resize", "do_center_crop", "do_rescale", "do_normalize"], True)
    steps_and_scale = steps | {"rescale_factor": 1 / 255}
    settings = steps_and_scale | files.read("preprocessor_config.json")
    is_known = (
        _is_plain(files, model_type="dinov2", **usual)
        and settings.get("image_processor_type") == "BitImageProcessor"
        and settings.keys() >= {"size", "crop_size", "image_mean", "image_std", "resample"}
        and settings.items() >= steps_and_scale.items()
        and all(isinstance(settings[key], dict) for key in ("size", "crop_size"))
        and len(set(settings["crop_size"].values())) == 1
    )

    def write(folder: Path) -> Facts:
        net, own_size = _Transformer(files, folder), settings["crop_size"]["height"]
        side = size or own_size
        net.finish(
            _class_token(net, side), onnx.TensorProto.FLOAT, ["rows", 3, side, side], "pixels"
        )
        identity = files.identity({"resize": RESIZES[side != own_size]}, side)
        numbers = stated_preparation(settings, side, side != own_size)
        return Facts(identity, net.config["hidden_size"], preparation=numbers)

    return write if is_known else None


def _class_token(net: _Transformer, side: int) -> str:
    """DINOv2's summary of square pictures of `side` pixels."""
    kernel = net["embeddings.patch_embeddings.projection.weight"]
    width, patch = len(kernel), kernel.shape[-1]
    if side < patch:
        raise ValueError(f"its pictures need at least {patch} pixels")
    bias = net["embeddings.patch_embeddings.projection.bias"]
    x = net.node("Conv", "pixels", kernel, bias, strides=[patch, patch])
    (places,) = net["embeddings.position_embeddings"]  # The class token's, then a square grid's.
    grid = places[1:].T.reshape(1, width, math.isqrt(len(places) - 1), -1)
    shape = [1, width, side // patch, side // patch]
    x = net.node("Add", x, net.node("Resize", grid, "", "", shape, mode="cubic"))
    x = net.node("Transpose", net.node("Reshape", x, [0, width, -1]), perm=[0, 2, 1])
    token_shape = net.node("Concat", net.node("Shape", "pixels", end=1), [1, width], axis=0)
    token = net.node("Expand", net["embeddings.cls_token"] + places[0], token_shape)
    x = net.node("Concat", token, x, axis=1)  # [rows, 1 + patches, width]
    for at in range(layers := net.config["num_hidden_layers"]):
        layer = f"encoder.layer.{at}"
        first, second = (net[f"{layer}.layer_scale{n}.lambda1"] for n in (1, 2))
        change = net.attention(net.norm(x, f"{layer}.norm1"), f"{layer}.attention.attention")
        if at == layers - 1:  # Nothing reads the patches after this.
            x, change = net.first_token(x), net.first_token(change)
        x = net.node("Add", x, net.linear(change, f"{layer}.attention.output.dense", first))
        change = net.norm(x, f"{layer}.norm2")
        x = net.node(
            "Add", x, net.feed_forward(change, f"{layer}.mlp.fc1", f"{layer}.mlp.fc2", second)
        )
    return net.norm(x, "layernorm")
