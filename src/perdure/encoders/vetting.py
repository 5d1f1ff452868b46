"""Refusing an encoder whose settings would make a library run code or read pickle.

A model file names its encoder, so whoever wrote the file chooses these settings. Turning off
`trust_remote_code` is not enough: other settings name a module to import, a kernel to download or
another model to load.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from perdure.encoders.files import EncoderFiles
from perdure.errors import PerdureError

_LEADS_ELSEWHERE = re.compile(
    r"trust_remote_code|allow_all_kernels|use_kernels|kernel_config|quantization_config"
    r"|transformers_weights|gguf_file|adapter_kwargs|custom_generate"
    r"|configuration_files|(tokenizer|processor|base_model)_name_or_path|backbone"
    r"|checkpoint_path|pretrained|pretrained_cfg_overlay|use_pretrained_backbone"
)
_STAGE = re.compile(
    r"sentence_transformers(\.\w+)+\.(Transformer|StaticEmbedding|Pooling|Dense|Normalize)"
)
_STAGE_FOLDER = re.compile(r"\.?|[0-9]_\w+")
_ACTIVATION = re.compile(r"torch\.nn\.modules\.(activation\.[A-Z]\w+|linear\.Identity)")
# Models of these types hand their settings to a second library, or keep a tokeniser in pickle.
_WRAPPERS = ("timm_wrapper", "timm_backbone", "transfo-xl")


def vet(files: EncoderFiles) -> None:
    for problem in _problems(files):
        raise PerdureError(
            f"Refused the encoder {files.name}: {problem}. Only safetensors weights for an "
            "architecture of the installed libraries are loaded, since anything else can run code."
        )


def _problems(files: EncoderFiles) -> Iterator[str]:
    if files.matching(["adapter_config.json"]):
        yield "it is an adapter for another model"
    for path in files.matching(["*config*.json"]):
        for key, value in _settings(files.read(str(path))):
            if _is_unsafe(key, value):
                yield f"{path.name} sets {key!r}"
    for path in files.matching(["model.safetensors.index.json"]):
        for shard in files.read(str(path))["weight_map"].values():
            if not re.fullmatch(r"model-[\w-]+\.safetensors", shard):
                yield f"it keeps weights in {shard!r}"
    for stage in files.read("modules.json"):
        kind = _STAGE.fullmatch(stage["type"])
        if not kind or not _STAGE_FOLDER.fullmatch(stage["path"]):
            yield f"it has the stage {stage['type']!r} in {stage['path']!r}"
        elif (
            kind[2] in ("Dense", "StaticEmbedding")
            and not Path(files.folder, stage["path"], "model.safetensors").exists()
        ):
            yield f"{stage['path']} has no model.safetensors"


def _settings(value: object) -> Iterator[tuple[str, object]]:
    """Every key and value, at any depth."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield key, inner
            if key != "label2id":  # Its keys are names of classes.
                yield from _settings(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _settings(inner)


def _is_unsafe(key: str, value: object) -> bool:
    if key.endswith(("_implementation", "_implementation_internal")):
        return "/" in str(value)  # A kernel is named as a repository.
    if key == "activation_function":
        return "." in str(value) and not _ACTIVATION.fullmatch(str(value))
    if key == "model_type":
        return value in _WRAPPERS
    if key == "weights_only":
        return not value
    return bool(value and _LEADS_ELSEWHERE.fullmatch(key))
