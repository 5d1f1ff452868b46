"""What a service has done: totals for Prometheus, and the last day by the minute for the page."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Literal

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily

from perdure.service.schemas import Answer, Check, Feedback, Minute, Timeline

MINUTES_KEPT = 24 * 60
CHECKS_KEPT = 2_000
MAX_SOURCES = 500
"""Each is a few series in Prometheus. Further sources are counted together, as `others`."""
RECENT_LABELS, RECENT_SECONDS, FEW_LABELS = 50, 3_600, 20
"""A source is judged by its latest labels of the last hour, if there are more than a few."""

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
        self.registry = registry = prometheus.CollectorRegistry()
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

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """A gauge, since `increase` misses all that a new source sends before its first scrape."""
        family = GaugeMetricFamily(
            "perdure_implausible_labels_ratio",
            f"The share of a source's latest {RECENT_LABELS} labels that the model ruled out.",
            labels=["model", "source"],
        )
        for model, monitor in list(self._monitors.items()):
            for one in monitor.feedback():
                if one.labels >= FEW_LABELS:
                    family.add_metric([model, one.source], one.implausible / one.labels)
        yield family


class Monitor:
    """Counts for one model, from any thread. It sees no input."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self._metrics, self._model = metrics, model
        self._lock = threading.Lock()
        self._minutes: deque[tuple[int, defaultdict[str, float]]] = deque(maxlen=MINUTES_KEPT)
        self._latest: dict[str, deque[tuple[float, Verdict]]] = {}
        self.checks: deque[Check] = deque(maxlen=CHECKS_KEPT)
        for outcome in ("model", "teacher", "unknown", "unusable"):
            metrics.answers.labels(model, outcome)

    def answered(self, answers: Iterable[Answer]) -> None:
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

    def taught(self, source: str, verdicts: list[Verdict]) -> None:
        with self._lock:
            if source not in self._latest and len(self._latest) >= MAX_SOURCES:
                source = "others"
            latest = self._latest.setdefault(source, deque(maxlen=RECENT_LABELS))
            latest.extend((time.time(), one) for one in verdicts if one != "new")
        self._metrics.lessons.labels(self._model, source).inc()
        for verdict, count in (counts := Counter(verdicts)).items():
            self._metrics.labels.labels(self._model, source, verdict).inc(count)
        self.add(labels=len(verdicts), agreed=counts["agreed"], implausible=counts["implausible"])

    def checked(self, check: Check) -> None:
        with self._lock:
            self.checks.append(check)
        self.set(
            check_accuracy=check.accuracy,
            check_precision=check.precision,
            check_coverage=check.coverage,
        )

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
            recent = {
                source: Counter(verdict for when, verdict in latest if when > since)
                for source, latest in self._latest.items()
            }
        return [
            Feedback(
                source=source, labels=n.total(), agreed=n["agreed"], implausible=n["implausible"]
            )
            for source, n in recent.items()
            if n
        ]

    def timeline(self) -> Timeline:
        with self._lock:
            minutes = [_minute(when, sums) for when, sums in self._minutes]
            checks = list(self.checks)
        return Timeline(minutes=minutes, checks=checks, sources=self.feedback())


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
