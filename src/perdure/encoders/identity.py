"""What a model remembers about its encoder."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from perdure.data.limits import MAX_IMAGE_SIZE


@dataclass(frozen=True)
class EncoderIdentity:
    """Everything that decides an encoder's output, and where to find the encoder again.

    Attributes:
        name: the full name on the Hugging Face Hub, or a folder's absolute path.
        revision: the commit on the Hub, or None for a folder.
        weights: the SHA-256 of its weights.
        preprocessing: its settings for pictures or for text, as JSON values.
        image_size: the side of the square that it sees, or None for text.
        prompt: what is put before every text. None is the encoder's own, if it has one.
        whole: whether a picture is stretched to the square, and not cropped as published.
        patch_mean: whether a picture's patches are averaged, as they are without a class token.
        bit_depth: the bits in use in 16-bit pictures that declare none.
    """

    name: str
    revision: Annotated[str, Meta(pattern=r"^[0-9a-f]{40}\Z")] | None
    weights: str
    preprocessing: dict[str, Any]
    image_size: Annotated[int, Meta(ge=1, le=MAX_IMAGE_SIZE)] | None
    prompt: str | None = None
    whole: bool = False
    patch_mean: bool = False
    bit_depth: Annotated[int, Meta(ge=8, le=16)] | None = None

    def difference(self, other: "EncoderIdentity") -> str | None:
        """Why the two give different features. A copy under another name gives the same ones."""
        if self.weights != other.weights:
            if self.name == other.name:
                return f"the encoder {self.name} has other weights under the same name"
            return f"the encoders differ ({self.name} and {other.name})"
        if self.image_size != other.image_size:
            return f"the image sizes differ ({self.image_size} and {other.image_size})"
        if self.prompt != other.prompt:
            return f"the prompts differ ({self.prompt!r} and {other.prompt!r})"
        if self.whole != other.whole:
            return "one crops its pictures and the other sees them whole"
        if self.patch_mean != other.patch_mean:
            return "one takes a picture's first patch and the other the mean of its patches"
        # A commit fixes the settings, even where the Hub's cache holds only some of its files.
        same_commit = self.revision is not None and self.revision == other.revision
        if self.preprocessing != other.preprocessing and not same_commit:
            return f"the encoder {other.name} has other preprocessing"
        return None
