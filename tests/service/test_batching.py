"""Requests that wait share a call to the model, and none is affected by another."""

import asyncio
import threading
import warnings

from perdure.errors import PerdureError, PerdureWarning
from perdure.service.batching import Batcher
from perdure.service.limits import MAX_WAITING_PREDICTIONS


def while_busy(requests):
    """What each request gets if it arrives while the model is busy, and the model's calls."""
    calls, busy, go_on = [], threading.Event(), threading.Event()

    def predict(inputs):
        busy.set()
        go_on.wait()
        calls.append(inputs)
        if "bad" in inputs:
            raise PerdureError("It is bad.")
        if "long" in inputs:
            warnings.warn(f"Cut item {inputs.index('long')}.", PerdureWarning, stacklevel=1)
        return inputs

    async def ask():
        batcher = Batcher(predict)
        first = asyncio.create_task(batcher.scores(["first"]))
        await asyncio.to_thread(busy.wait)
        later = [asyncio.create_task(batcher.scores(inputs)) for inputs in requests]
        await asyncio.sleep(0)
        go_on.set()
        return (await asyncio.gather(first, *later, return_exceptions=True))[1:]

    return asyncio.run(ask()), calls[1:]


def test_waiting_requests_share_one_call_and_get_their_own_answers():
    requests = [["a"], ["b", "c"], ["d"]]
    results, calls = while_busy(requests)
    assert calls == [["a", "b", "c", "d"]]
    assert [scores for scores, _ in results] == requests


def test_an_error_or_a_notice_reaches_only_the_request_that_caused_it():
    (good, bad, long), _ = while_busy([["a"], ["bad"], ["long"]])
    assert good == (["a"], [])
    assert str(bad) == "It is bad."
    assert long[1] == ["Cut item 0."]


def test_records_with_other_columns_or_a_decimal_comma_are_kept_apart():
    _, calls = while_busy([[{"a": 1}], [{"a": 2, "b": 3}], [{"a": "2,5"}], [{"a": 4}]])
    assert calls == [[{"a": 1}, {"a": 4}], [{"a": 2, "b": 3}], [{"a": "2,5"}]]


def test_the_queue_has_a_limit():
    (*answered, refused), _ = while_busy([["a"]] * (MAX_WAITING_PREDICTIONS + 1))
    assert [scores for scores, _ in answered] == [["a"]] * MAX_WAITING_PREDICTIONS
    assert refused.status == 429
