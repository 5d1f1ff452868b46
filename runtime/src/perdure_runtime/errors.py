"""The errors that a caller can mend."""


class InputError(ValueError):
    """An input that the model cannot take, or a folder that is not a whole bundle."""


class Undecodable(InputError):
    """Bytes that cannot be shown as a picture. The message is the reason alone."""
