"""What a service has done: totals for Prometheus, and the last day by the minute for the page."""

import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import numpy as np
import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import choose_encoder

from perdure.core.changes import Part, Teach
from perdure.core.state import State
from perdure.service.live import Done, LiveModel
from perdure.service.schemas import AnswerReply, Check, Feedback, Minute, Timeline

MINUTES_KEPT = 24 * 60
CHECKS_KEPT = 2_000
MAX_SOURCES = 500
"""Each is a few series in Prometheus. Further sources are counted together, as `others`."""
RUN, LEAST_RUN, RECENT_SECONDS = 30, 20, 3_600
"""A source is judged by its worst run of labels in the last hour, and not by its latest: the model
learns what it is told, so even wrong labels soon look plausible."""

IMPLAUSIBLE_ODDS = 0.02
"""Of a label, against the model's own answer. Honest corrections are seldom so unlikely."""

Verdict = Literal["agreed", "corrected", "implausible", "new"]
"""How a label compares with what the model would have answered before it learnt the label."""

_GAUGES = {
    "version": "The version of the model that answers.",
    "examples": "The examples that the model holds.",
    "check_accuracy": "The share of held-out rows whose best guess is right.",
    "check_precision": "The share of the answers to held-out rows that is right.",
    "check_coverage": "The share of held-out rows that gets an answer.",
    "teacher_budget_left": "The requests that may still be sent to the teacher.",
    "teacher_agreement": "The estimated share of recent answers that the teacher would give too.",
}


class Metrics:
    """The series of all the models of one service. Each has the label `model`."""

    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        self._monitors: dict[str, Monitor] = {}

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, text, ("model", *labels), "perdure", registry=registry)

        def histogram(
            name: str, text: str, *labels: str, ends: list[float]
        ) -> prometheus.Histogram:
            return prometheus.Histogram(
                name, text, ("model", *labels), "perdure", registry=registry, buckets=ends
            )

        self.answers = counter("answers", "Inputs, by who answered them, if anyone.", "outcome")
        self.lessons = counter("lessons", "Lessons that changed the model.", "source")
        self.labels = counter("labels", "Labels, against the model's answer.", "source", "verdict")
        self.novelty = histogram(
            "novelty", "How unfamiliar inputs were.", ends=[0.1, 0.25, 0.5, 0.75, 0.9]
        )
        self.seconds = histogram(
            "request_duration_seconds",
            "How long requests took.",
            "route",
            "status",
            ends=[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10],
        )
        self.gauges = {
            name: prometheus.Gauge(name, text, ["model"], "perdure", registry=registry)
            for name, text in _GAUGES.items()
        }
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def monitor(self, model: str) -> "Monitor":
        """It outlives the unloading of its model."""
        if model not in self._monitors:
            self._monitors[model] = Monitor(self, model)
        return self._monitors[model]

    def scraped(self, accept: str) -> tuple[bytes, str]:
        """The body and its media type."""
        for monitor in list(self._monitors.values()):
            monitor.refresh()
        encode, kind = choose_encoder(accept)
        return encode(self._registry), kind

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """A gauge, since `increase` misses all that a new source sends before its first scrape."""
        family = GaugeMetricFamily(
            "perdure_implausible_labels_ratio",
            f"The share that the model had ruled out, of a source's worst {RUN} recent labels.",
            labels=["model", "source"],
        )
        for model, monitor in list(self._monitors.items()):
            for one in monitor.feedback():
                if one.labels >= LEAST_RUN:
                    family.add_metric([model, one.source], one.implausible / one.labels)
        yield family


class Monitor:
    """Counts for one model, from any thread. It sees no input."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self._metrics, self._model = metrics, model
        self._lock = threading.Lock()
        self._minutes: deque[tuple[int, defaultdict[str, float]]] = deque(maxlen=MINUTES_KEPT)
        self._latest: dict[str, deque[Verdict]] = {}
        self._worst: dict[str, tuple[float, Counter[Verdict]]] = {}
        self._live: Callable[[], LiveModel | None] = lambda: None
        self.checks: deque[Check] = deque(maxlen=CHECKS_KEPT)
        for outcome in ("model", "teacher", "record", "unknown", "unusable"):
            metrics.answers.labels(model, outcome)

    def answered(self, answers: Iterable[AnswerReply]) -> None:
        for answer in answers:
            outcome: str = answer.by
            if answer.label is None and answer.by == "model":
                outcome = "unusable" if answer.confidence is None else "unknown"
            self._metrics.answers.labels(self._model, outcome).inc()
            self.add(answers=1, unknown=answer.label is None, teacher=answer.by == "teacher")
            if answer.novelty is not None:
                self._metrics.novelty.labels(self._model).observe(answer.novelty)
                self.add(novelty=answer.novelty, with_novelty=1)

    def timed(self, route: str, status: int, seconds: float) -> None:
        self._metrics.seconds.labels(self._model, route, status).observe(seconds)
        if route == "/predict":
            self.add(seconds=seconds, timed=1)

    def _changed(self, done: Done) -> None:
        for change in done.changes:
            if isinstance(change, Teach) and change.event and change.event.kind == "learn":
                parts = (part for part in change.parts if part.labels)
                verdicts = [one for part in parts for one in _verdicts(done.before, part)]
                self._taught(change.event.origin, verdicts)

    def _taught(self, source: str, verdicts: list[Verdict]) -> None:
        with self._lock:
            if source not in self._latest and len(self._latest) >= MAX_SOURCES:
                source = "others"
            latest, now = self._latest.setdefault(source, deque(maxlen=RUN)), time.time()
            for verdict in (one for one in verdicts if one != "new"):
                latest.append(verdict)
                run, (when, worst) = Counter(latest), self._worst.get(source, (0, Counter()))
                if run["implausible"] >= worst["implausible"] or now - when > RECENT_SECONDS:
                    self._worst[source] = now, run
        self._metrics.lessons.labels(self._model, source).inc()
        for kind, count in (counts := Counter(verdicts)).items():
            self._metrics.labels.labels(self._model, source, kind).inc(count)
        self.add(labels=len(verdicts), agreed=counts["agreed"], implausible=counts["implausible"])

    def checked(self, check: Check) -> None:
        with self._lock:
            self.checks.append(check)
        self.set(
            check_accuracy=check.accuracy,
            check_precision=check.precision,
            check_coverage=check.coverage,
        )

    def follow(self, live: LiveModel) -> None:
        """Count its lessons. Its version is read at each scrape, while it is loaded."""
        live.on_done.append(self._changed)
        self._live = weakref.ref(live)

    def refresh(self) -> None:
        if (live := self._live()) and (state := live.model.state):
            self.set(version=state.version, examples=state.examples)

    def set(self, **gauges: float | None) -> None:
        for name, value in gauges.items():
            if value is not None:
                self._metrics.gauges[name].labels(self._model).set(value)

    def add(self, **amounts: float) -> None:
        """Add to this minute's sums."""
        minute = int(time.time() // 60 * 60)
        with self._lock:
            if not self._minutes or self._minutes[-1][0] < minute:
                self._minutes.append((minute, defaultdict(float)))
            for name, amount in amounts.items():
                self._minutes[-1][1][name] += amount

    def feedback(self) -> list[Feedback]:
        since = time.time() - RECENT_SECONDS
        with self._lock:
            recent = {name: run for name, (when, run) in self._worst.items() if when > since}
        return [
            Feedback(
                source=source, labels=n.total(), agreed=n["agreed"], implausible=n["implausible"]
            )
            for source, n in recent.items()
        ]

    def timeline(self) -> Timeline:
        with self._lock:
            minutes = [_minute(when, sums) for when, sums in self._minutes]
            checks = list(self.checks)
        return Timeline(minutes=minutes, checks=checks, sources=self.feedback())


def _verdicts(state: State | None, part: Part) -> Iterator[Verdict]:
    columns = {name: at for at, name in enumerate(state.class_names if state else ())}
    scores = state.probabilities(part.features) if state and columns else part.features
    for names, p in zip(part.labels or (), scores, strict=True):
        if not (state and columns and columns.keys() >= {*names}):
            yield "new"
            continue
        given = [columns[name] for name in names]
        if state.multi_label:
            likelihood = np.where(np.isin(np.arange(len(p)), given), p, 1 - p)
            odds = (likelihood / np.maximum(p, 1 - p)).min()
        else:
            odds = p[given[0]] / p.max()
        yield "agreed" if odds == 1 else "corrected" if odds >= IMPLAUSIBLE_ODDS else "implausible"


def _minute(when: int, sums: defaultdict[str, float]) -> Minute:
    means = {
        name: sums[name] / sums[count] if sums[count] else None
        for name, count in (
            ("novelty", "with_novelty"),
            ("seconds", "timed"),
            ("agreement", "with_agreement"),
        )
    }
    return Minute.model_validate({**sums, **means, "time": when})
