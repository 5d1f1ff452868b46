"""How much a client may ask at once, and the refusals that HTTP has a status for."""

from perdure.errors import PerdureError

MAX_BODY_BYTES = 32_000_000
MAX_INPUTS = 1_000
MAX_TOP = 100
MAX_WAITING_PREDICTIONS = 256
MAX_WAITING_CHANGES = 64
MAX_POOL_ITEMS = 200_000
MAX_POOL_BYTES = 2_000_000_000
"""Of a pool's features, which are held in memory."""


class Refusal(PerdureError):
    """A mistake with an HTTP status of its own. Any other `PerdureError` gets 422."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def too_many(what: str, limit: int) -> Refusal:
    return Refusal(429, f"{limit} {what} are waiting already, which is the limit. Try again soon.")
