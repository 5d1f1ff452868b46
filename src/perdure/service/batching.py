"""Predictions that arrive while others are being made go through the encoder together."""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

from perdure.service.limits import MAX_WAITING_PREDICTIONS, too_many
from perdure.service.notices import noticing
from perdure.service.schemas import Input
from perdure.service.served import Scored

INPUTS_PER_BATCH = 64
_COMMA = re.compile(r",\d")


@dataclass(frozen=True)
class _Request:
    inputs: list[Input]
    result: Future[tuple[list[Scored], list[str]]] = field(default_factory=Future)

    @property
    def shape(self) -> Hashable:
        """Requests of one shape are read together as each would be alone.

        Among records, one's column or decimal comma would change how another's are read.
        """
        records = (one for one in self.inputs if isinstance(one, dict))
        if any(_COMMA.search(str(cell)) for record in records for cell in record.values()):
            return id(self)
        return frozenset(frozenset(x) if isinstance(x, dict) else type(x) for x in self.inputs)


class Batcher:
    """One thread that predicts. It never waits for a batch to fill, so a lone request is fast."""

    def __init__(self, score: Callable[[list[Input]], list[Scored]]) -> None:
        self._score = score
        self._waiting: deque[_Request] = deque()
        self._thread = ThreadPoolExecutor(1, "predictions")

    async def scores(self, inputs: list[Input]) -> tuple[list[Scored], list[str]]:
        """Each input's scores, and the notices."""
        if len(self._waiting) >= MAX_WAITING_PREDICTIONS:
            raise too_many("predictions", MAX_WAITING_PREDICTIONS)
        request = _Request(inputs)
        request.result.set_running_or_notify_cancel()  # From here on it cannot be cancelled.
        self._waiting.append(request)
        self._thread.submit(self._answer_waiting)
        return await asyncio.wrap_future(request.result)

    def close(self) -> None:
        self._thread.shutdown()

    def _answer_waiting(self) -> None:
        batches: dict[Hashable, list[_Request]] = {}
        taken = 0
        while self._waiting and taken < INPUTS_PER_BATCH:
            request = self._waiting.popleft()
            batches.setdefault(request.shape, []).append(request)
            taken += len(request.inputs)
        for batch in batches.values():
            self._answer(batch)

    def _answer(self, batch: list[_Request]) -> None:
        try:
            with noticing() as notices:
                found = iter(self._score([one for request in batch for one in request.inputs]))
        except Exception as error:
            if len(batch) == 1:
                batch[0].result.set_exception(error)
                return
            notices.append(str(error))
        for request in batch:
            if notices and len(batch) > 1:  # An error or a notice belongs to one of them alone.
                self._answer([request])
            else:
                request.result.set_result((list(islice(found, len(request.inputs))), notices))
