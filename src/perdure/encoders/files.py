"""Finding an encoder's files, in a folder or on the Hugging Face Hub, and knowing them again."""

import difflib
import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from perdure.data.description import EncoderIdentity, Role
from perdure.errors import PerdureError, import_extra

# The Hub's client reads this when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_WEIGHTS = ("model.safetensors", "model-*.safetensors")
_SETTINGS = (
    "config.json",
    "adapter_config.json",  # So that an adapter beside known weights is not taken for those.
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
)


def _with_module_folders(patterns: Iterable[str]) -> list[str]:
    """sentence-transformers keeps each later stage in a folder such as 1_Pooling."""
    return [folder + pattern for pattern in patterns for folder in ("", "[0-9]_*/")]


@dataclass(frozen=True)
class EncoderFiles:
    """An encoder on disk. `name` and `revision` are those of `EncoderIdentity`."""

    name: str
    revision: str | None
    folder: Path

    def matching(self, patterns: Iterable[str]) -> list[Path]:
        found = (self.folder.glob(pattern) for pattern in _with_module_folders(patterns))
        return sorted({path for paths in found for path in paths if path.is_file()})

    def read(self, name: str) -> Any:
        """The content of one of its JSON files, or {} if it has no such file."""
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.is_file() else {}

    @cached_property
    def weights(self) -> str:
        if not (paths := self.matching(_WEIGHTS)):
            raise PerdureError(
                f"The encoder {self.name} has no model.safetensors. Weights in other formats are "
                "not read, since most need pickle, which can run code."
            )
        return self._digest(paths)

    @property
    def size(self) -> int:
        """The bytes of its weights."""
        return sum(path.stat().st_size for path in self.matching(_WEIGHTS))

    @cached_property
    def settings(self) -> str:
        """Only the files' own content goes in, so a newer library does not orphan a model."""
        return self._digest(self.matching(_SETTINGS))

    def identity(self, settings: dict[str, Any], image_size: int | None) -> EncoderIdentity:
        as_stored = json.loads(json.dumps({**settings, "files": self.settings}))
        return EncoderIdentity(self.name, self.revision, self.weights, as_stored, image_size)

    def _digest(self, paths: Iterable[Path]) -> str:
        total = hashlib.sha256()
        for path in paths:
            with path.open("rb") as file:
                total.update(path.relative_to(self.folder).as_posix().encode())
                total.update(hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__


def locate(name: str, role: Role, known: EncoderIdentity | None = None) -> EncoderFiles:
    """The files of a folder, of a repository on the Hub, or of a model that has a short name."""
    if known and known.name == name and known.revision:
        # The Hub's newest commit may hold other weights than those that the model was taught with.
        return _from_hub(name, known.revision)
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's methods raise on odd names.)
    if os.path.isdir(folder):  # noqa: PTH112
        return EncoderFiles(str(folder.resolve()), None, folder.resolve())
    if folder.is_absolute() or name.startswith("."):
        raise PerdureError(
            f"There is no encoder folder {folder}. If it has moved, give its place with --encoder."
        )
    owner, _, model = name.rpartition("/")
    if role == "text":
        return _from_hub(name if owner else f"sentence-transformers/{name}")
    is_short = not owner or (owner == "timm" and "." not in model)
    return _from_hub(_timm_repository(model) if is_short else name)


def _timm_repository(name: str) -> str:
    """`resnet18` is `timm/resnet18.a1_in1k`."""
    timm = import_extra("timm", "vision")
    names = [*timm.list_models(), *timm.list_pretrained()]
    if name in names and (found := timm.get_pretrained_cfg(name)) and found.hf_hub_id:
        return str(found.hf_hub_id)
    nearest = difflib.get_close_matches(name, names, n=3)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    raise PerdureError(
        f"The encoder {name!r} is neither a folder nor a timm model with published weights.{hint} "
        "A name on the Hugging Face Hub has two parts, as in facebook/dinov2-small."
    )


def _from_hub(name: str, revision: str | None = None) -> EncoderFiles:
    """Fetch the weights and the settings, and never a file of code. The Hub's client keeps them."""
    import huggingface_hub
    from huggingface_hub import errors, utils

    def snapshot(**options: Any) -> EncoderFiles:
        options |= {
            "revision": revision,
            "allow_patterns": _with_module_folders(_WEIGHTS + _SETTINGS),
        }
        folder = Path(huggingface_hub.snapshot_download(name, **options))
        return EncoderFiles(name, folder.name, folder)

    had_bars = not utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        return snapshot()
    except Exception as error:  # The client passes on the errors of its HTTP library.
        with suppress(Exception):  # It turns to its cache for some errors only, and not a proxy's.
            return snapshot(local_files_only=True)
        if revision and isinstance(error, errors.RevisionNotFoundError):
            # Its history was squashed. The hashes tell whether the newest commit is the same.
            return _from_hub(name)
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        advice = "Check the name and the connection"
        if isinstance(error, errors.GatedRepoError):
            advice = f"It is gated: accept its terms on its page, and {log_in}"
        elif isinstance(error, errors.RepositoryNotFoundError):
            advice = f"Check the name. If it is private, {log_in}"
        raise PerdureError(
            f"Could not get the encoder {name!r} from the Hugging Face Hub ({first_line(error)}). "
            f"{advice}, or give --encoder a folder that holds the model."
        ) from error
    finally:
        if had_bars:
            utils.enable_progress_bars()
