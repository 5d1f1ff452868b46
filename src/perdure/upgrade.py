"""`upgrade`: moving a model to another encoder, or to today's defaults, from a dump of inputs.

Sums cannot be translated from one encoder to another, so they are made anew. The record gives the
dump's taught rows their labels back. Its other rows stand in for the taught rows that it lacks,
under the old model's answers. Stand-ins are not on the record. A missing row stays on it, with its
weight below zero, so that it can be taught again exactly and a later dump can bring it back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress
from typing import Any

import msgspec
import numpy as np

from perdure.analysis.answers import best_guesses, labels_guessed, novelty_or_none
from perdure.analysis.batches import Encoded, RowBatch, batches, present_names, was_taught
from perdure.analysis.calibrate import renewed
from perdure.analysis.compare import Comparison, compare, require_harmless
from perdure.classifier import Draft, starting_point, warn
from perdure.core import priors
from perdure.core.calibration import Calibration, recheck_calibration, staleness
from perdure.core.changes import Part, Replace, Teach, apply
from perdure.core.record import Entries, Names, Record, names_of
from perdure.core.state import HistoryEntry, State, as_count, examples_of, quoted
from perdure.data.description import InputDescription
from perdure.data.options import IMAGE_OPTIONS, TEXT_OPTIONS, ReadOptions
from perdure.data.rows import Request, Source
from perdure.data.sources import Data, read_source
from perdure.encoders.featuriser import Featuriser
from perdure.encoders.loading import DEFAULT_TEXT_ENCODER
from perdure.errors import PerdureError
from perdure.learners.base import Examples, Learner

MOST_STAND_INS = 20_000
STAND_IN_WEIGHT = 4
"""A class's stand-ins weigh at most this many times what it lacks, so later labels still count."""
FOREIGN_NOVELTY = 0.5
"""The old model cannot label a row that is stranger than this."""
THIN_CLASS = 5
COMPARED_ROWS = 2_000
_ENCODER_OPTIONS = ("encoder", *TEXT_OPTIONS, *IMAGE_OPTIONS)


@dataclass(frozen=True)
class UpgradeReport:
    """The outcome of `Model.upgrade`. Examples are counted by their weight.

    Attributes:
        recovered, missing: the taught examples that the data holds, and those that it lacks.
        recorded: how many of the recovered ones were new to the record.
        rebuilt: whether the sums were made anew. If not, they still hold the missing examples.
        stand_ins: the rows that the old model labelled in place of the missing examples.
        thin: each class that lost examples and now rests on under five rows, with their number.
        agreement: the share of the data's rows that the two models answer alike. It is taken on
            untaught rows if there are any, and is None if the old encoder cannot be loaded.
        check: what changed on the rows that it was checked against, if any.
        recalibrated: whether the calibration was renewed on those rows.
    """

    recovered: float
    missing: float
    recorded: float
    rebuilt: bool
    stand_ins: int = 0
    thin: dict[str, int] = field(default_factory=dict)
    agreement: float | None = None
    check: Comparison | None = None
    recalibrated: bool = False


class Upgrade:
    """Works out the new `state` and its `report`, and changes nothing."""

    def __init__(self, old: State, data: Data, labels: Any, request: Request) -> None:
        old.require_whole()
        asked, plain = request.options, ReadOptions()
        unset = {name: getattr(plain, name) for name in _ENCODER_OPTIONS}
        self._request = replace(request, options=replace(asked, **unset))
        self._dump = dump = read_source(data, self._request, labels)
        if dump.is_features and old.description.encoders:
            raise PerdureError(f"{dump.name} holds features. Give the texts or pictures instead.")
        options = _with_own_encoders(asked, old.description)
        self._source = self._through(replace(request, known=None, options=options))

        draft = Draft(old)
        draft.recognise(dump)
        self._old, self._unrecorded = draft.state, _unrecorded(draft.state)
        self._record, self._shown = self._surveyed()
        entries = self._record.entries
        is_shown = np.isin(entries.key, self._shown)
        self._recovered, lacking = (entries.take(is_shown == side) for side in (True, False))
        self._had = self._by_class(self._recovered)
        self._missing, missing = self._by_class(lacking), abs(lacking.weight).sum()
        if self._unrecorded:
            self._missing = (np.array([*old.counts.values()]) - self._had).round(6).clip(0)
            missing = max(old.examples - abs(self._recovered.weight).sum(), self._missing.max())

        # Sums that can be kept are worth more than any stand-ins.
        differs = old.description.difference(self._source.description)
        rebuilt = round(missing, 6) == 0 or bool(differs and asked != self._request.options)
        self._stand_ins, self._thin, self._covered = 0, dict[str, int](), _covered(old)
        self.state = self._finished(self._rebuilt(missing) if rebuilt else self._kept(differs))
        known = self.state.record.entries
        recovered = abs(known.weight[np.isin(known.key, self._shown)]).sum()
        recorded = abs(known.weight).sum() - abs(old.record.entries.weight).sum()
        recovered, missing, recorded = (
            as_count(round(x, 6)) for x in (recovered, missing, recorded)
        )
        self.report = UpgradeReport(
            recovered,
            missing,
            recorded,
            rebuilt,
            self._stand_ins,
            self._thin,
            self._agreement(self.state),
        )

    def check(self, as_before: Encoded, rows: Encoded, max_drop: float) -> None:
        """Refuse to do harm on labelled rows, as each model reads them, and calibrate on them."""
        comparison = compare(self._old, self.state, rows, as_before)
        require_harmless(comparison, max_drop, rows.name, "upgrade")
        fit = renewed(self.state, rows) if staleness(self.state) else None
        self.state = replace(self.state, calibration=fit or self.state.calibration)
        self.report = replace(self.report, check=comparison, recalibrated=bool(fit))

    def change(self, source: str | None) -> Replace:
        names = " and ".join(one.name for one in self.state.description.encoders.values())
        event = HistoryEntry.now(
            "upgrade", f"from {self._dump.name}{names and ' to '}{names}", source
        )
        return Replace(self.state, event=msgspec.structs.replace(event, examples=self._covered))

    def _finished(self, state: State) -> State:
        """With the classes' names, a pool if it had one, and what is left of its calibration."""
        old, draft = self._old, Draft(replace(state, calibration=Calibration()))
        draft.apply(priors.describing(draft.state, self._request.options.device))
        if old.pool and not (state.pool or self._stand_ins):
            draft.apply(priors.pooling(draft.state, self._source, None))
        outdated = ""
        if old.description.difference(state.description):
            outdated = "its encoder"
        elif (draft.state.settings, draft.state.pool) != (old.settings, old.pool):
            outdated = "its learner"
        return recheck_calibration(replace(draft.state, calibration=old.calibration), 0, outdated)

    def _through(self, request: Request) -> Source:
        featuriser = Featuriser(self._dump, request, cache=True)
        return replace(self._dump, description=featuriser.description, featurise=featuriser)

    @cached_property
    def _old_source(self) -> Source:
        """Not needed if every row is recovered, so a model can leave an encoder that is gone."""
        return self._through(self._request)

    # What the dump holds

    def _surveyed(self) -> tuple[Record, np.ndarray]:
        """The record with the dump's labelled rows, if it may lack them, and the dump's keys."""
        shown, keys, weights, labels = [], [Entries().key], [Entries().weight], list[Names]()
        for batch in batches(self._dump):
            shown.append(batch.keys)
            if len((rows := self._vouched(batch)).rows):
                keys.append(rows.keys)
                weights.append(_weights(rows))
                labels += rows.labels(self._old)
        if not shown:
            raise PerdureError(f"No row of {self._dump.name} can be used.")
        columns = np.concatenate(keys), labels, np.concatenate(weights), len(self._old.history)
        return self._old.record.changed([], *columns), np.unique(np.concatenate(shown))

    def _vouched(self, batch: RowBatch) -> RowBatch:
        """The rows that, by their labels, are among the examples that the record lacks."""
        given = batch.rows.labels if self._unrecorded else None
        is_class = [
            label is not None and {*present_names(self._old, label)} <= self._old.counts.keys()
            for label in given or [None] * len(batch.rows)
        ]
        return batch.take(np.array(is_class) & ~was_taught(self._old, batch.keys))

    def _by_class(self, entries: Entries) -> np.ndarray:
        table = self._record.labels
        weights, totals = np.bincount(entries.label, abs(entries.weight), len(table)), self._zeros
        for labels, weight in compress(zip(table, weights, strict=True), weights):
            totals[[self._old.outputs[name] for name in labels.now]] += weight
        return totals

    @property
    def _zeros(self) -> np.ndarray:
        return np.zeros(len(self._old.labels))

    def _rows(self, source: Source, keys: np.ndarray) -> Iterator[RowBatch]:
        """The first row with each of the sorted `keys`."""
        is_due = np.ones(len(keys), bool)
        for batch in batches(source) if len(keys) else ():
            firsts = np.sort(np.unique(batch.keys, return_index=True)[1])
            places = keys.searchsorted(batch.keys[firsts]).clip(max=len(keys) - 1)
            is_new = (keys[places] == batch.keys[firsts]) & is_due[places]
            is_due[places[is_new]] = False
            yield from batch.take(firsts[is_new]).scorable(self._old)
        if is_due.any():
            raise PerdureError(f"{source.name} changed while it was being read.")

    @property
    def _others(self) -> np.ndarray:
        """The keys of the rows that were not taught. They are hashes, so the first are a sample."""
        return np.setdiff1d(self._shown, self._recovered.key)

    def _examples(self, entries: Entries) -> Iterator[Examples]:
        for batch in self._rows(self._source, np.unique(entries.key)):
            found, order = entries.of_keys(batch.keys), np.argsort(batch.keys)
            features = batch.features[order[batch.keys[order].searchsorted(found.key)]]
            labels = [self._record.labels[place].now for place in found.label.tolist()]
            yield self._named(features, labels, abs(found.weight))

    def _named(self, x: np.ndarray, labels: Sequence[Names], weights: np.ndarray) -> Examples:
        return examples_of(x, labels, weights, self._old.outputs, self._old.multi_label)

    # With the sums kept

    def _kept(self, differs: str | None) -> State:
        old, record = self._old, self._record
        if differs:
            self._source = self._old_source
            warn(
                "The model reads its inputs as it did, since its sums hold rows that "
                f"{self._dump.name} lacks. For today's way, give all that it was taught, or name "
                "the encoder so that other rows stand in."
            )
        if record.examples > old.record.examples and not self._holds_vouched():
            record = old.record
            warn(
                f"The model cannot have been taught all the labelled rows of {self._dump.name}, so "
                "they were not put on its record. Give only rows that it was taught."
            )
        learner, entries = old.learner.fork(), record.entries
        learner.modernise()
        is_back = (entries.weight < 0) & np.isin(entries.key, self._shown)
        if len((back := entries.take(is_back)).key):
            learner.teach(self._examples(back))
        counts = np.array([*old.counts.values()]) + self._by_class(back)
        weights = np.where(is_back, -entries.weight, entries.weight)
        return replace(
            old,
            learner=learner,
            counts=_counts(old, counts),
            examples=as_count(old.examples - back.weight.sum()),
            record=Record(record.labels, entries._replace(weight=weights)),
        )

    def _holds_vouched(self) -> bool:
        """Whether the sums stay sound without those rows, as they must if they hold them."""
        old, held = self._old, self._by_class(self._record.entries)
        if not old.old_lessons or (held.round(6) > np.round([*old.counts.values()], 6)).any():
            return False
        vouched = (rows for x in batches(self._old_source) if len((rows := self._vouched(x)).rows))
        try:
            parts = (Part(x.features, _weights(x), were=x.labels(old)) for x in vouched)
            apply(old, Teach(parts))
        except PerdureError:
            return False
        return True

    # With the sums made anew

    def _rebuilt(self, missing: float) -> State:
        old, counts, rows = self._old, self._had, self._zeros
        stand_ins = self._standing_in(missing) if round(missing, 6) else None
        weight = 0.0
        if stand_ins:
            given, weights = stand_ins.y, stand_ins.weights
            if old.multi_label:
                rows, counts = given.sum(0), counts + weights @ given
            else:
                rows = np.bincount(given, minlength=len(rows))
                counts = counts + np.bincount(given, weights, len(rows))
            self._stand_ins, weight = len(weights), round(float(weights.sum()), 9)
        support = zip(old.names, np.ceil(self._had + rows).tolist(), self._missing, strict=True)
        thin = {name: int(n) for name, n, lacks in support if lacks and n < THIN_CLASS}
        self._thin = {name: thin[name] for name in old.class_names if name in thin}
        if lost := [name for name, n in self._thin.items() if not n]:
            raise PerdureError(
                f"{self._dump.name} has no row that was taught as {quoted(lost, 12)}, and none "
                "that the model takes for that. So that no class is lost, the model is as it was. "
                "Add such rows, or drop what is no longer needed."
            )
        self._covered = 0 if self._unrecorded and missing else as_count(weight)
        entries = self._record.entries
        signed = abs(entries.weight) * np.where(np.isin(entries.key, self._shown), 1, -1)
        return replace(
            old,
            learner=self._taught(stand_ins),
            description=self._source.description,
            counts=_counts(old, counts),
            examples=as_count(abs(self._recovered.weight).sum() + weight),
            described={},
            pool=0,
            record=Record(self._record.labels, entries._replace(weight=signed)),
            old_lessons=(),
        )

    def _taught(self, stand_ins: Examples | None) -> Learner:
        learner = _fresh_learner(self._old, self._source.description)
        if stand_ins or len(self._recovered.key):  # A model may know only names and a pool.
            learner.teach(chain(self._examples(self._recovered), [stand_ins] if stand_ins else []))
        return learner

    def _standing_in(self, missing: float) -> Examples | None:
        """The other rows that the old model can label. Each counts as much as it is sure."""
        old, features, answers = self._old, [], []
        for batch in self._rows(self._old_source, self._others[:MOST_STAND_INS]):
            if (novelty := novelty_or_none(old, batch.features)) is not None:
                batch = batch.take(novelty <= FOREIGN_NOVELTY)
            if len(batch.rows):
                answers.append(old.probabilities(batch.features).astype(np.float32))
                features.append(self._source.featurise(batch.rows))
        if not features:
            return None
        x, probabilities = np.concatenate(features), np.concatenate(answers)
        if old.multi_label:
            names = old.class_names
            labels = [tuple(compress(names, row)) for row in labels_guessed(old, probabilities)]
            weight = min(len(x), np.ceil(STAND_IN_WEIGHT * missing)) / len(x)
            return self._named(x, labels, np.full(len(x), weight))
        first = self._weighed(x, probabilities)
        if first is None or old.settings.name != "exact" or len(old.predicted) < 2:
            return first
        # The new encoder has a say in the labels too, through a model taught all the other rows.
        guesses = np.array(old.predicted)[probabilities.argmax(1)]
        learner, is_used = self._taught(first), self._missing[guesses] > 0
        some = first.x[:COMPARED_ROWS]
        leads = [
            np.diff(np.sort(scores(some))[:, -2:]) for scores in (learner.logits, learner.margins)
        ]
        sharpness = np.median(leads[0] / (leads[1] + 1e-12))
        others = learner.left_out(first)[:, old.predicted]
        others[np.bincount(first.y)[first.y] < THIN_CLASS] = 0  # Left out, a rare class is lost.
        joint = np.log(probabilities[is_used] + 1e-30) + sharpness * others
        joint = np.exp(joint - joint.max(1, keepdims=True))
        return self._weighed(first.x, joint / joint.sum(1, keepdims=True))

    def _weighed(self, x: np.ndarray, probabilities: np.ndarray) -> Examples | None:
        y, sure = np.array(self._old.predicted)[probabilities.argmax(1)], probabilities.max(1)
        totals = np.bincount(y, sure, len(self._missing))
        wanted = np.ceil(np.minimum(totals, STAND_IN_WEIGHT * self._missing))
        weights = sure * (wanted[y] / totals[y])
        if not (used := weights > 0).any():
            return None
        return Examples(x[used].astype(float), y[used], len(totals), weights[used])

    def _agreement(self, new: State) -> float | None:
        try:
            source = self._old_source
        except PerdureError:
            return None
        keys, alike = self._others if len(self._others) else self._shown, list[bool]()
        for batch in self._rows(source, keys[:COMPARED_ROWS]):
            before = best_guesses(self._old, batch.features)
            after = best_guesses(new, self._source.featurise(batch.rows))
            alike += (names_of(a) == names_of(b) for a, b in zip(before, after, strict=True))
        return float(np.mean(alike))


def _covered(state: State) -> float:
    """The weight of the stand-ins, if the record lists all that they stand for."""
    return next((one.examples for one in reversed(state.history) if one.kind == "upgrade"), 0)


def _unrecorded(state: State) -> bool:
    """Whether the model was taught examples that its record does not list."""
    return state.unknown_examples > _covered(state) + 1e-3


def _weights(batch: RowBatch) -> np.ndarray:
    return np.ones(len(batch.rows)) if batch.rows.weights is None else batch.rows.weights


def _counts(state: State, counts: np.ndarray) -> dict[str, float]:
    return dict(zip(state.names, map(as_count, counts.round(10).tolist()), strict=True))


def _with_own_encoders(asked: ReadOptions, old: InputDescription) -> ReadOptions:
    """An encoder that is not named stays. The default one may give way to a multilingual one."""
    text, image, options = old.encoders.get("text"), old.encoders.get("image"), asked
    if text and asked.encoder in (None, text.name):
        prompt = text.prompt if asked.prompt is None else asked.prompt
        name = asked.encoder or (None if text.name == DEFAULT_TEXT_ENCODER else text.name)
        options = replace(options, encoder=name, prompt=prompt)
    if image:
        options = replace(options, bit_depth=asked.bit_depth or image.bit_depth)
        if (asked.image_encoder or (None if text else asked.encoder)) in (None, image.name):
            size = asked.image_size or image.image_size
            options = replace(options, image_encoder=image.name, image_size=size)
    return options


def _fresh_learner(old: State, description: InputDescription) -> Learner:
    """With today's defaults for whatever the model's owner did not choose."""
    own, problem = old.settings, old.learner.problem
    if own.name != "exact":
        return State.empty(own, description, old.seed, problem.device).learner
    chosen = own.stored()
    usual = type(own).from_stored(chosen | {"width": None}).for_new_model(problem).stored()
    width = None if chosen["width"] == usual["width"] else chosen["width"]
    keywords = {"head": "exact", "width": width, "scaling": chosen["scaling"], "seed": old.seed}
    return starting_point(keywords, description, problem.device).learner
