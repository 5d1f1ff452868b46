"""`Model`: a classifier with its encoder and input columns, as a model file holds it."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from perdure.analysis.batches import Encoded
from perdure.analysis.compare import allowed_drop, compare, require_harmless
from perdure.analysis.report import LessonReport, Sample
from perdure.analysis.summary import Erasure, TaughtRows, remains
from perdure.classifier import chosen_settings, conflict, warn
from perdure.core import priors
from perdure.core.changes import Change, Part, Replace, Teach
from perdure.core.lessons import Lesson
from perdure.core.state import HistoryEntry, Label, State
from perdure.data.description import InputDescription
from perdure.data.labels import label_text
from perdure.data.rows import UNSURE, Request, Source, input_key
from perdure.data.sources import Data
from perdure.devices import checked_device
from perdure.encoders import feature_cache
from perdure.errors import PerdureError
from perdure.learners.base import LearnerSettings
from perdure.progress import Progress, silent
from perdure.reviewer import Labels, Reviewer, named_as
from perdure.storage import PathLike, locked
from perdure.store import model_file, stored
from perdure.store.versions import Version, moment
from perdure.teacher.client import Teacher
from perdure.teacher.rounds import label_pool
from perdure.upgrade import Upgrade, UpgradeReport
from perdure_runtime.bundle import MANIFEST

if TYPE_CHECKING:
    from perdure.estimator import ContinualClassifier
    from perdure.export.bundle import Agreement

_ENCODER_OPTIONS = ("encoder", "prompt")


class Model(Reviewer):
    """Learns classes from texts, pictures and tables. Each command is one of its methods.

    Wherever a method takes `data`, that is a file, a folder, a data frame, an array, or a list of
    texts, pictures or records; `labels` and `sample_weight` go with data in memory. Further
    keywords say how to read it, as the commands' flags do: `label`, `text`, `ignore`, `encoder`
    and the other fields of `ReadOptions`. The model remembers its columns and encoder, and gives
    every label back as text. A call that is refused or interrupted leaves it exactly as it was.

    Args:
        head, method: as for `ContinualClassifier`.
        device: `cpu`, `cuda` or `auto`, for the encoder and the learner.
        progress: called as `progress(activity, done, total)` while data is read.
        settings: `width`, `scaling`, `hidden`, `lr`, `batch_size` and `epochs` as for
            `ContinualClassifier`, and `seed` for its `random_state`.
    """

    def __init__(
        self,
        head: str | LearnerSettings = "exact",
        method: Any = "naive",
        *,
        device: str = "cpu",
        progress: Progress = silent,
        **settings: Any,
    ) -> None:
        self._keywords = {"head": head, "method": method, **settings}
        chosen_settings(self._keywords)
        self._device = checked_device(device)
        self.progress = progress

    def __repr__(self) -> str:
        state = self._state
        if not (state and state.labels):
            return f"<Model {chosen_settings(self._keywords)[0]}, not taught yet>"
        return f"<Model {state.settings.stored()['head']}: {state}>"

    @property
    def classes(self) -> list[str]:
        """The classes that are predicted, in the order of `predict_proba`'s columns."""
        state = self._state
        return state.class_names if state else []

    @property
    def description(self) -> InputDescription:
        """The columns and the encoder that the model remembers."""
        return self._settled.description

    @property
    def classifier(self) -> "ContinualClassifier":
        """A copy of the model as a scikit-learn estimator, which takes features."""
        from perdure.estimator import estimator_around

        return estimator_around(self._taught, self._device)

    def learn(
        self,
        data: Data | None = None,
        labels: Labels = None,
        *,
        classes: priors.Classes | None = None,
        pool: Data | None = None,
        names: bool | None = None,
        source: str | None = None,
        force: bool = False,
        closed: bool = False,
        by_model: bool = False,
        check: Data | None = None,
        check_labels: Labels = None,
        max_drop: float | None = None,
        teacher: str | None = None,
        teacher_model: str | None = None,
        budget: int | None = None,
        replies: PathLike | None = None,
        **reading: Any,
    ) -> LessonReport:
        """Learn one lesson. A row that the model knows counts once, and its last label wins.

        Args:
            classes: classes that need no example, for a model of texts. That is a table with the
                columns `label` and, if you like, `description`; a dict of those; or a list.
            pool: texts or pictures without labels to learn from, in place of any earlier pool.
            names: whether the classes' names are prior knowledge. The model remembers it, and a
                new model of texts starts with True.
            source: who or what gave the labels, by which `labels` finds them again.
            force: count known rows once more, and allow a class called `unknown`.
            closed: refuse a label that is no class yet.
            by_model: a language model gave the labels, so they never replace a person's.
            check: labelled rows. If the accuracy of the model's classes on them would fall by
                over `max_drop` points (1), it raises `HarmfulLessonError` and learns nothing.
            teacher, teacher_model, budget: an OpenAI-compatible address, a language model there,
                and the most requests to it. It labels the most useful rows of unlabelled `data`.
            replies: the file that keeps what it said, so that a later call pays for no row again.
        """
        drop = allowed_drop(max_drop, check)
        # The reading flags are for the first of the data, the pool and the classes.
        encoding = reading.get("encoding") if data is None and pool is None else None
        declared = {} if classes is None else priors.read_classes(classes, encoding)
        if teacher or teacher_model or budget is not None:
            asked = Teacher(teacher, teacher_model, budget)
            if data is None or labels is not None or pool is not None:
                raise PerdureError("A teacher labels the data, so give no labels and no pool.")
            rows = self.read(data, None, "ignored", teaching=True, **reading)
            data, declared, pool = self._ask(asked, rows, declared, names, replies)
            if data is None and not declared:
                return LessonReport()
            source, by_model = source or asked.source, True
        with self._writing:
            first = self._first_input(data, labels, pool, declared, reading)
            if self._state:
                _refuse_late_id(self._state, first.description)
            with self._changing(before := self.state_for(first.description)) as draft:
                lesson, sample, reader = None, Sample(), self.holding(before)
                if data is not None:
                    draft.recognise(first)
                    lesson = Lesson(draft.state, first, force, by_model)
                    parts = sample.watching(_admitted(lesson, before, declared, closed, force))
                    event = HistoryEntry.now("learn", first.name, source, by_model)
                    draft.apply(Teach(parts, event=event))
                    _warn_of_known_rows(lesson, before, draft.state, first.name, force)

                def noted(kind: str, name: str) -> HistoryEntry | None:
                    """One call makes one version, which its first change names."""
                    is_first = draft.state.version == before.version
                    return HistoryEntry.now(kind, name, source) if is_first else None

                has_encoder = not first.is_features  # The next lesson of texts catches up.
                if declared or names is not None:
                    named = noted("describe", "the classes")
                    draft.apply(
                        priors.describing(draft.state, self._device, declared, names, named)
                    )
                elif has_encoder and (draft.state.version != before.version or pool is not None):
                    draft.apply(priors.describing(draft.state, self._device))
                if pool is not None:
                    rows = first
                    if data is not None:
                        rows = reader.read(pool, None, "ignored", teaching=True)
                    draft.apply(priors.pooling(draft.state, rows, noted("pool", rows.name)))
                comparison = None
                if check is not None and before.labels and draft.state is not before:
                    checked = Encoded(reader.read(check, check_labels))
                    comparison = compare(before, draft.state, checked)
                    require_harmless(comparison, drop, checked.name)
                return sample.report(before, draft.state, lesson, pool is not None, comparison)

    def _first_input(
        self, data: Data, labels: Labels, pool: Data, declared: dict[str, str], reading: Any
    ) -> Source:
        """The first of them that is given, which settles a new model's columns and encoder."""
        if data is not None:
            return self.read(data, labels, "required", teaching=True, **reading)
        if pool is not None:
            return self.read(pool, None, "ignored", teaching=True, **reading)
        if not declared:
            raise PerdureError("Give labelled data, a list of classes or a pool to learn from.")
        texts = [priors.class_text(name, text) for name, text in declared.items()]
        options = {name: reading[name] for name in _ENCODER_OPTIONS if name in reading}
        return self.read(texts, None, "ignored", teaching=not self._state, **options)

    def _ask(
        self,
        teacher: Teacher,
        rows: Source,
        offered: dict[str, str],
        names: bool | None,
        replies: PathLike | None,
    ) -> tuple[Source | None, dict[str, str], Source | None]:
        """The teacher's lesson, the classes that are still to declare, and the pool."""
        student = self.holding(start := self.state_for(rows.description)).recording(None)
        declared = offered if priors.takes_names(start) and start.descriptions != offered else {}
        if declared:
            student.learn(classes=declared, names=names)
        lesson = label_pool(student, rows, offered, teacher, replies)
        return lesson, declared, rows if priors.takes_pool(start) else None

    def undo(
        self,
        data: Data,
        labels: Labels = None,
        *,
        force: bool = False,
        source: str | None = None,
        **reading: Any,
    ) -> dict[str, float]:
        """Take taught rows out exactly, from any lessons, and give their examples per class.

        A row without a label goes whatever it was taught as. One that has been given another label
        since stays, unless the undo is forced. One that was never taught is refused.
        """
        with self._changing() as draft:
            rows = self.read(data, labels, "optional", **reading)
            rows.require_ids()
            return draft.undo(rows, HistoryEntry.now("undo", rows.name, source), force)

    def erase(
        self,
        data: Data,
        labels: Labels = None,
        *,
        force: bool = False,
        source: str | None = None,
        **reading: Any,
    ) -> Erasure:
        """Undo rows, wipe them from the feature cache, and say what remains of them.

        The next save to the model's file deletes its earlier versions, which still hold the rows.
        Rows that an earlier undo took out are not subtracted again.
        """
        with self._changing(self._settled) as draft:
            rows = self.read(data, labels, "optional", **reading)
            rows.require_ids()
            version, event = draft.state.version, HistoryEntry.now("erase", rows.name, source)
            counts = draft.undo(rows, event, force)
            if draft.state.version == version:
                draft.apply(Replace(draft.state, event=event))
            return Erasure(counts, feature_cache.erase(_cache_keys(rows)), remains(draft.state))

    def upgrade(
        self,
        data: Data,
        labels: Labels = None,
        *,
        check: Data | None = None,
        check_labels: Labels = None,
        max_drop: float | None = None,
        source: str | None = None,
        **reading: Any,
    ) -> UpgradeReport:
        """Move the model to another `encoder`, or without one to today's defaults.

        `data` is any dump of inputs. Its taught rows get their labels back from the record, and
        its other rows stand in for those that it lacks. Its own labels are read only by a model
        that was taught before it had a record. It refuses to lose a class. `check` and `max_drop`
        are as for `learn`, and a calibration is renewed on those rows.
        """
        drop = allowed_drop(max_drop, check)
        with self._changing() as draft:
            old, options = draft.state, self._options(reading)
            as_written = {name: name for name in old.spellings}
            request = Request(options, old.description, "optional", self.progress, as_written)
            upgrade = Upgrade(old, data, labels, request)
            if check is not None:
                rows = (
                    Encoded(self.holding(x).read(check, check_labels)) for x in (old, upgrade.state)
                )
                upgrade.check(next(rows), next(rows), drop)
            draft.apply(upgrade.change(source))
        return upgrade.report

    def labels(
        self,
        data: Data,
        *,
        source: str | None = None,
        since: str | None = None,
        until: str | None = None,
        **reading: Any,
    ) -> TaughtRows:
        """What each row was taught as, when and by whom, as a stream. No encoder runs.

        With a `source`, or times in ISO 8601, it gives only the rows that were taught by that
        source and within those times.
        """
        self._settled.require_record()
        span = since and moment(since), until and moment(until, is_end=True)
        rows = self.read(data, None, "ignored", **reading)
        rows.require_ids()
        return TaughtRows(self._settled, rows, source, span[0] or None, span[1] or None)

    def rename(self, old: Label, new: Label, *, pool: bool = False) -> Self:
        """Give a class another name. With `pool` that may be another class's, making them one.

        In later data, the old name keeps meaning the class.
        """
        if label_text(new, "The renamed class") == UNSURE:
            raise PerdureError(f"No class can be called {UNSURE!r}: that is the answer for none.")
        return super().rename(old, new, pool=pool)

    def require_settings(self, **settings: Any) -> None:
        """Refuse settings other than the model's own, which cannot change after a lesson."""
        if state := self._state:
            why = conflict(state.settings, state.seed, settings, state.learner.problem)
        else:
            why = conflict(*chosen_settings(self._keywords), settings)
        if why:
            raise PerdureError(
                f"The model was set up with {why}. Start a new model to change that."
            )

    def export(  # type: ignore[override]
        self, path: PathLike, *, bundle: bool = False, int8: bool = False, check: Data = None
    ) -> "Agreement | None":
        """Write one ONNX file from features to probabilities, with the class names inside.

        With `bundle`, write a folder from which `perdure_runtime` predicts raw inputs. `int8` makes
        that smaller and faster, and gives how often it agrees with the model on the inputs `check`.
        """
        from perdure.export.bundle import export_bundle

        if bundle:
            name = next((file.name for file in reversed([*self._seen])), "")
            return export_bundle(Path(path).expanduser(), self._taught, int8, check, name)
        if int8 or check is not None:
            raise PerdureError("--int8 and --check go with --bundle.")
        super().export(named_as(path, ".onnx"))
        return None

    @classmethod
    def load(
        cls,
        path: PathLike,
        device: str = "cpu",
        progress: Progress = silent,
        *,
        to_predict: bool = False,
    ) -> Self:
        """Read a model file. `to_predict` skips the sums: it is faster, but cannot learn.

        A bundle's folder gives a model that only answers.
        """
        if ((path := Path(path).expanduser()) / MANIFEST).is_file():
            from perdure.export.bundled import open_bundle

            return cls.around(open_bundle(path), device, progress)
        state = stored.load(path, checked_device(device), to_predict).state
        return cls.around(state, device, progress)._came_from(path)

    @classmethod
    @contextmanager
    def editing(
        cls,
        path: PathLike,
        new: Self | None = None,
        device: str = "cpu",
        progress: Progress = silent,
    ) -> Iterator[Self]:
        """Lock a model file, yield its model, and save that if it changed without an error.

        Other writers wait, so no lesson is lost. `new` is used if there is no file yet.
        """
        path = Path(path).expanduser()
        if new is None:
            model_file.require_file(path)
        with locked(path):
            exists = path.exists()
            model = cls.load(path, device, progress) if exists or new is None else new
            before = model._state if exists else None
            yield model
            if model._state is not before:
                model.save(path)

    @classmethod
    def history(cls, path: PathLike) -> list[Version]:
        """The versions that `revert` can go to, oldest first, and then the present one."""
        return stored.history(Path(path).expanduser())

    @classmethod
    def revert(
        cls, path: PathLike, to: int | str | None = None, *, source: str | None = None
    ) -> Self:
        """Take back a model file's last change, or go back `to` a version's number or to a time.

        That is a change like any other, so reverting again brings back what it took.
        """
        path = Path(path).expanduser()
        return cls.around(stored.revert(path, to, source).stored.state)._came_from(path)

    # For the service and the commands

    @classmethod
    def around(cls, state: State, device: str = "cpu", progress: Progress = silent) -> Self:
        return cls(state.settings, seed=state.seed, device=device, progress=progress)._hold(state)

    def recording(self, changes: list[Change] | None) -> Self:
        """A copy that adds each change that it makes to `changes`, for a journal."""
        recorder = copy.copy(self)
        recorder._changes = changes
        return recorder

    def _twin(self) -> Self:
        return type(self)(device=self._device, progress=self.progress, **self._keywords)


def _refuse_late_id(state: State, description: InputDescription) -> None:
    if description.id and not state.description.id and state.record.examples:
        raise PerdureError(
            "The model was taught rows without an id, and would count them again with one. Leave "
            "out --id, undo those rows first, or start a new model."
        )


def _admitted(
    parts: Iterable[Part], state: State, declared: Mapping[str, str], closed: bool, force: bool
) -> Iterator[Part]:
    for part in parts:
        new = {name for names in {*(part.labels or ())} for name in names} - state.counts.keys()
        if UNSURE in new and not force:
            raise PerdureError(
                f"The label {UNSURE!r} is the model's answer for no class, so it cannot be one. "
                "Leave those rows unlabelled, or call their class something else, such as 'other'."
            )
        for name in sorted(new - declared.keys()) if closed else ():
            state.class_named(name)  # It refuses, and names the nearest class.
        yield part


def _warn_of_known_rows(
    lesson: Lesson, before: State, after: State, name: str, force: bool
) -> None:
    if after.version == before.version:
        warn(f"The rows of {name} were already taught, so they were left out.")
    elif not (force or after.description.identifies_rows) and 2 * lesson.repeated > lesson.new > 1:
        warn(
            f"{lesson.repeated:,} rows of {name} look like taught ones, and were added to them, "
            "since rows without an id may be alike. If they are the same rows, `revert` and teach "
            "only the new ones, or start a model with --id."
        )
    elif (lesson.known or lesson.relabelled) and not after.learner.keeps_sums:
        warn(
            f"A network cannot subtract. It was trained once more on {lesson.known:,} known rows, "
            f"and on {lesson.relabelled:,} under a new label. What it learnt or keeps under an old "
            "label only fades."
        )


def _cache_keys(source: Source) -> Iterator[bytes]:
    for rows in source.rows():
        for column, items in zip(source.description.inputs, rows.inputs, strict=False):
            if column.encoder and rows.block is None:
                yield from (input_key(column.role, item) for item in items)
