"""What a model remembers about its encoder."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from perdure.inputs.limits import MAX_IMAGE_SIZE


@dataclass(frozen=True)
class EncoderIdentity:
    """Everything that decides an encoder's output, and where to find the encoder again.

    Attributes:
        name: the full name on the Hugging Face Hub, or a folder's absolute path.
        revision: the commit on the Hub, or None for a folder.
        weights: the SHA-256 of its weights.
        preprocessing: its settings for pictures or for text, as JSON values.
        image_size: the side of the square that it sees, or None for text.
    """

    name: str
    revision: Annotated[str, Meta(pattern=r"^[0-9a-f]{40}\Z")] | None
    weights: str
    preprocessing: dict[str, Any]
    image_size: Annotated[int, Meta(ge=1, le=MAX_IMAGE_SIZE)] | None

    def difference(self, other: "EncoderIdentity") -> str | None:
        """Why the two give different features. A copy under another name gives the same ones."""
        if self.weights != other.weights:
            if self.name == other.name:
                return f"the encoder {self.name} has other weights under the same name"
            return f"the encoders differ ({self.name} and {other.name})"
        if self.image_size != other.image_size:
            return f"the image sizes differ ({self.image_size} and {other.image_size})"
        # A commit fixes the settings, even where the Hub's cache holds only some of its files.
        same_commit = self.revision is not None and self.revision == other.revision
        if self.preprocessing != other.preprocessing and not same_commit:
            return f"the encoder {other.name} has other preprocessing"
        return None
