"""Finding an encoder's files, in a folder or on the Hugging Face Hub, and knowing them again."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from perdure.data.description import EncoderIdentity
from perdure.errors import PerdureError, import_extra

_WEIGHTS = ("model.safetensors", "model-*.safetensors")
_SETTINGS = (
    "config.json",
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


def in_folder(folder: Path) -> EncoderFiles:
    if not folder.is_dir():
        raise PerdureError(
            f"There is no encoder folder {folder}. If it has moved, give its place with --encoder."
        )
    return EncoderFiles(str(folder.resolve()), None, folder.resolve())


def from_hub(name: str, revision: str | None, extra: str) -> EncoderFiles:
    """Fetch the weights and the settings, and never a file of code. The Hub's client keeps them."""
    hub, utils = (import_extra(f"huggingface_hub{part}", extra) for part in ("", ".utils"))
    patterns = _with_module_folders(_WEIGHTS + _SETTINGS)
    had_bars = not utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The client passes on the errors of its HTTP library.
        if revision and isinstance(error, utils.RevisionNotFoundError):
            # Its history was squashed. The hashes tell whether the newest commit is the same.
            return from_hub(name, None, extra)
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        advice = "Check the name and the connection"
        if isinstance(error, utils.GatedRepoError):
            advice = f"It is gated: accept its terms on its page, and {log_in}"
        elif isinstance(error, utils.RepositoryNotFoundError):
            advice = f"Check the name. If it is private, {log_in}"
        raise PerdureError(
            f"Could not get the encoder {name!r} from the Hugging Face Hub ({cause}). {advice}, "
            "or give --encoder a folder that holds the model."
        ) from error
    finally:
        if had_bars:
            utils.enable_progress_bars()
    return EncoderFiles(name, folder.name, folder)
