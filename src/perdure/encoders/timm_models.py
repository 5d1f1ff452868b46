"""Image models of the timm library."""

import difflib
import math

from perdure.encoders.base import ImageNetwork
from perdure.encoders.files import EncoderFiles
from perdure.errors import PerdureError, import_extra
from perdure_runtime.pictures import Preparation


def hub_name(name: str) -> str:
    """The repository behind a short name: `resnet18` is `timm/resnet18.a1_in1k`."""
    timm = import_extra("timm", "vision")
    tagged = timm.list_pretrained()
    if name in tagged or name in timm.list_models():
        found = timm.get_pretrained_cfg(name)
        if found and found.hf_hub_id:
            return str(found.hf_hub_id)
    nearest = difflib.get_close_matches(name, [*timm.list_models(), *tagged], n=3)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    raise PerdureError(
        f"The encoder {name!r} is neither a folder nor a timm model with published weights.{hint} "
        "A name on the Hugging Face Hub has two parts, as in facebook/dinov2-small."
    )


def load(files: EncoderFiles, size: int | None) -> ImageNetwork:
    timm = import_extra("timm", "vision")
    config = files.read("config.json")
    published = config.get("pretrained_cfg", config)
    settings = timm.data.resolve_data_config(pretrained_cfg=published)
    channels, height, _ = settings["input_size"]
    arguments = dict(config.get("model_args") or {})
    if size not in (None, height):
        settings |= {"input_size": (channels, size, size), "crop_pct": 1.0, "crop_mode": "center"}
        if published.get("fixed_input_size"):
            arguments["img_size"] = size
    # Naming the one file keeps timm from choosing another in the folder, which may be pickle. With
    # the classifier at its stored size, timm insists on finding every weight.
    stored = {
        "file": str(files.folder / "model.safetensors"),
        "custom_load": False,
        "input_size": published["input_size"],
        "num_classes": config.get("num_classes", published.get("num_classes", 1000)),
        "label_offset": 0,
    }
    model = timm.create_model(
        _architecture(config["architecture"]),
        pretrained=True,
        pretrained_cfg_overlay=stored,
        **arguments | {"num_classes": stored["num_classes"]},
    )
    model.reset_classifier(0)
    transform = timm.data.create_transform(**settings)
    kept = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
    side = settings["input_size"][1]
    return ImageNetwork(
        model,
        lambda picture: transform(picture.convert("L") if channels == 1 else picture),
        model,
        {key: settings[key] for key in kept},
        Preparation(
            side,
            "stretch" if settings["crop_mode"] == "squash" else "short side",
            math.floor(side / settings["crop_pct"]),
            settings["interpolation"],
            "even",
            list(settings["mean"]),
            list(settings["std"]),
        ),
    )


def _architecture(name: str) -> str:
    # timm reads a prefix such as "hf-hub:" as another place to load from.
    if not name.isidentifier():
        raise ValueError(f"{name!r} is not an architecture")
    return name
