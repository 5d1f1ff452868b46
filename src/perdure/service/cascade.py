"""Answering locally when sure, and otherwise with the teacher's reply, which is then learnt."""

import asyncio
import warnings
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from perdure.core.record import names_of, row_keys
from perdure.data.memory_source import Inline
from perdure.errors import PerdureError, PerdureWarning
from perdure.model import Model
from perdure.service.live import Done, LiveModel
from perdure.service.monitoring import Monitor
from perdure.service.notices import noticing
from perdure.service.schemas import AnswerReply, Input
from perdure.service.served import Scored
from perdure.teacher.client import Reply, Teacher, classes_of, contents, replies_beside
from perdure.teacher.deferral import WINDOW, Deferral, Route

AT_ONCE = 16
LATE_FACTOR = 3
"""A reply that is too late for its answer has been paid for, so it is awaited so much longer."""
LESSON_SECONDS = 1.0
"""How long an answer waits for its lesson, so that the client's next request profits from it."""


@dataclass
class _Case:
    """One usable input. The teacher's or the record's label replaces the one in `answer`."""

    input: Input
    answer: AnswerReply
    guess: Any
    confidence: float
    route: Route
    reply: Reply = None


class Cascade:
    def __init__(
        self, live: LiveModel, teacher: Teacher, agreement: float, timeout: float, monitor: Monitor
    ) -> None:
        if not 0 < agreement < 1:
            raise PerdureError(f"The agreement is a share between 0 and 1, unlike {agreement}.")
        if not timeout > 0:
            raise PerdureError(f"The teacher's timeout must be above 0 seconds, unlike {timeout}.")
        self._timeout = timeout
        self._live, self._monitor, self._deferral = live, monitor, Deferral(agreement)
        self._teacher = teacher.opened(replies_beside(live.path))
        self._threads = ThreadPoolExecutor(AT_ONCE, "teacher")
        self._latest: deque[tuple[bool, float | None]] = deque(maxlen=WINDOW)
        self._told: set[str] = set()
        monitor.set(teacher_budget_left=teacher.left)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._teacher.close()

    async def revise(
        self,
        inputs: list[Input],
        scores: list[Scored],
        answers: list[AnswerReply],
        allowed: list[str] | None,
    ) -> list[str]:
        """Replace the doubtful `answers`, and give notices of what went wrong."""
        cases = [
            self._case(*one)
            for one in zip(inputs, scores, answers, strict=True)
            if one[1].probabilities is not None
        ]
        doubted = [case for case in cases if case.route != "local"]
        notices = await self._consult(doubted, allowed) if doubted else []
        for case in cases:
            by, estimate = case.answer.by, self._deferral.agreement(case.route)
            self._latest.append((by == "teacher", share := estimate if by == "model" else 1.0))
            if share is not None:
                self._monitor.add(agreement=share, with_agreement=1)
        self._monitor.set(teacher_budget_left=self._teacher.left, teacher_agreement=self._agreement)
        return notices

    def _case(self, given: Input, scored: Scored, answer: AnswerReply) -> _Case:
        p = scored.probabilities
        assert p is not None
        confidence = float(np.maximum(p, 1 - p).prod() if scored.state.multi_label else p.max())
        route = self._deferral.route(confidence, is_withheld=answer.label is None)
        return _Case(given, answer, scored.answer(min_confidence=0).label, confidence, route)

    async def _consult(self, cases: list[_Case], allowed: list[str] | None) -> list[str]:
        asked = {self._threads.submit(self._ask, case): case for case in cases}
        waits = [asyncio.wrap_future(one) for one in asked]
        await asyncio.wait(waits, timeout=self._timeout)
        troubles, replied = Counter[str](), []
        for future, case in asked.items():
            if future.cancel() or not future.done():
                troubles[f"it did not reply within {self._timeout:g} s"] += 1
                self._teacher.rest_for(self._timeout)
                future.add_done_callback(partial(self._learn_late, case))
            elif (by := future.result()) in ("teacher", "record"):
                replied += [case] * (by == "teacher" and case.reply is not None)
                label = case.reply
                if isinstance(label, tuple):
                    label = [one for one in label if not allowed or one in allowed]  # type: ignore[assignment]
                if not (allowed and isinstance(label, str)) or label in allowed:
                    case.answer.label, case.answer.confidence, case.answer.by = label, None, by  # type: ignore[assignment]
            elif case.route == "deferred":  # An audit that fails costs the client nothing.
                troubles[by] += 1
        notices = [
            f"The model gave {n:,} doubtful answer{'s' * (n != 1)} without the teacher: {why}."
            for why, n in troubles.items()
        ]
        for why in troubles.keys() - self._told:
            self._told.add(why)
            warnings.warn(f"The teacher was passed over: {why}.", PerdureWarning, stacklevel=1)
        if replied:
            lesson = asyncio.wrap_future(self._learn(replied))
            lesson.add_done_callback(asyncio.Future.exception)  # Seen, even if it comes too late.
            await asyncio.wait([lesson], timeout=LESSON_SECONDS)
            if lesson.done() and (error := lesson.exception()):
                notices.append(f"The teacher's labels were not learnt. {error}")
        return notices

    def _ask(self, case: _Case) -> str:
        """Fill in the reply and say who gave it, or else say why there is none."""
        model, teacher = self._live.model, self._teacher
        state = model.state
        assert state is not None
        try:
            with noticing():  # The answer has these notices already.
                source = model.read(Inline([case.input]), None, "ignored")
                (rows,) = source.rows()
            keys = row_keys(source, rows)
            (label,), key = state.taught_as(keys), int(keys[0])
            if label is not None and state.dropped.isdisjoint(names_of(label)):
                case.reply = label
                return "record"
            if teacher.said_none(key):
                return "record"
            if teacher.was_paid(key):  # If its label was undone, that is to hold.
                return "it has been asked about that input already"
            if teacher.rest:
                return "it is left to rest, since its last requests failed"
            (content,) = contents(state.description, rows)
            case.reply = teacher.ask(key, content, classes_of(state), state.multi_label)
        except PerdureError as error:
            return str(error).rstrip(".")
        agreed = case.reply is not None and names_of(case.reply) == names_of(case.guess)
        self._deferral.compare(case.confidence, agreed, case.route)
        return "teacher"

    def _learn_late(self, case: _Case, future: Future[str]) -> None:
        if not future.cancelled() and future.result() == "teacher" and case.reply is not None:
            self._learn([case])

    def _learn(self, cases: list[_Case]) -> Future[Done]:
        inputs, labels = Inline([x.input for x in cases]), [x.reply for x in cases]

        def making(model: Model) -> object:
            source = self._teacher.source
            return model.learn(inputs, labels, source=source, by_model=True, closed=True)

        try:
            return self._live.submit(making)
        except PerdureError as error:  # Too many changes are waiting.
            refused = Future[Done]()
            refused.set_exception(error)
            return refused

    @property
    def _agreement(self) -> float | None:
        shares = [share for _, share in list(self._latest) if share is not None]
        return fmean(shares) if shares else None

    def info(self) -> dict[str, Any]:
        teacher, latest = self._teacher, list(self._latest)
        minutes = [one for one in self._monitor.timeline().minutes[-60:] if one.answers]
        return {
            "model": teacher.name,
            "budget": teacher.budget,
            "spent": teacher.spent,
            "local_share": fmean(not asked for asked, _ in latest) if latest else None,
            "agreement": self._agreement,
            "minutes": [
                {"time": x.time, "local_share": 1 - x.teacher / x.answers, "agreement": x.agreement}
                for x in minutes
            ],
        }
