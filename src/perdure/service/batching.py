"""Predictions that arrive while others are being made go through the encoder together."""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

from perdure.service.limits import MAX_WAITING_PREDICTIONS, too_many, unusable
from perdure.service.notices import noticing
from perdure.service.schemas import Answer, Input, Predictions

INPUTS_PER_BATCH = 64
_COMMA = re.compile(r",\d")

Predict = Callable[[list[Input], int], list[Answer | None]]
"""An answer for each input, with so many classes in its ranking."""


@dataclass(frozen=True)
class _Request:
    inputs: list[Input]
    top: int
    result: Future[Predictions] = field(default_factory=Future)

    @property
    def shape(self) -> Hashable:
        """Requests of one shape are read together as each would be alone.

        Among records, one's column or decimal comma would change how another's are read.
        """
        records = (one for one in self.inputs if isinstance(one, dict))
        if any(_COMMA.search(str(cell)) for record in records for cell in record.values()):
            return id(self)
        keys = (frozenset(one) if isinstance(one, dict) else type(one) for one in self.inputs)
        return self.top, frozenset(keys)


class Batcher:
    """One thread that predicts. It never waits for a batch to fill, so a lone request is fast."""

    def __init__(self, predict: Predict) -> None:
        self._predict = predict
        self._waiting: deque[_Request] = deque()
        self._thread = ThreadPoolExecutor(1, "predictions")

    async def predictions(self, inputs: list[Input], top: int) -> Predictions:
        if len(self._waiting) >= MAX_WAITING_PREDICTIONS:
            raise too_many("predictions", MAX_WAITING_PREDICTIONS)
        request = _Request(inputs, top)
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
                inputs = [one for request in batch for one in request.inputs]
                found = self._predict(inputs, batch[0].top)
            if None in found:
                raise unusable(found.index(None), notices)
        except Exception as error:
            if len(batch) == 1:
                batch[0].result.set_exception(error)
                return
            notices.append(str(error))
        if notices and len(batch) > 1:  # An error or a notice belongs to one of them alone.
            for request in batch:
                self._answer([request])
            return
        answers = filter(None, found)
        for request in batch:
            own = list(islice(answers, len(request.inputs)))
            request.result.set_result(Predictions(answers=own, notices=notices))
