"""Tables of records: dictionaries in memory, JSON as tools lay it out, and ARFF."""

import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from perdure.data.description import TEXT_NAMES
from perdure.data.labels import chosen_names
from perdure.data.limits import MAX_JSON_CHARACTERS, MAX_LINE_CHARACTERS
from perdure.data.rows import Request
from perdure.data.tables.delimited import DataFile, TextFile
from perdure.data.tables.table import (
    LABEL_NAMES,
    NAMES_ROW,
    Lines,
    TableFile,
    expected_keys,
)
from perdure.errors import PerdureError, PerdureWarning, listed, unknown
from perdure_runtime.cells import column_key

Keyed = Mapping[Any, Any]

_RECORDS_FOR_HEADER = 1_000
_LISTS_OF_TEXTS = ("patterns", "examples", "utterances", "phrases")
_ARFF_DATE = re.compile(r"""^(@attribute\s+(?:'[^']*'|"[^"]*"|\S+))\s+date\b.*""", re.IGNORECASE)
"""The library has no dates. As strings they are known by their content."""
_CLASS_KEYS = ("tag", "name")


def _key_spellings(records: Iterable[Keyed]) -> list[list[Any]]:
    """Each column's keys. `City` and `city` are one column, unless a record has them both."""
    shapes = list(dict.fromkeys(tuple(record) for record in records))
    alike: dict[str, list[Any]] = {}
    for key in dict.fromkeys(chain.from_iterable(shapes)):
        alike.setdefault(column_key(str(key)), []).append(key)
    columns: list[list[Any]] = []
    for keys in alike.values():
        are_one = len(keys) == 1 or all(len(set(keys).intersection(one)) < 2 for one in shapes)
        columns += [keys] if are_one else [[key] for key in keys]
    return columns


def _values(record: Keyed, columns: Sequence[Sequence[Any]]) -> list[Any]:
    return [
        record.get(keys[0] if len(keys) == 1 else next((k for k in keys if k in record), None))
        for keys in columns
    ]


def from_columns(columns: Mapping[Any, Sequence[Any]]) -> list[Keyed]:
    if len(set(map(len, columns.values()))) > 1:
        raise PerdureError("The columns in the dictionary must all have the same length.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class Records(TableFile):
    """A mapping for each row. A key that a record lacks is an empty cell."""

    def __init__(self, records: Sequence[Keyed | None], folder: Path | None) -> None:
        super().__init__("the list of records", folder)
        self._records = [record or {} for record in records]
        self._columns, self.length = _key_spellings(self._records), len(records)

    def lines(self) -> Lines:
        yield NAMES_ROW, [keys[0] for keys in self._columns]
        for number, record in enumerate(self._records):
            self.done = number / len(self._records)
            yield number, _values(record, self._columns)


class JsonFile(TextFile):
    """An object on each line, an array of objects, or an object that wraps a table."""

    options = ("sheet",)

    def __init__(self, stored: DataFile, request: Request) -> None:
        super().__init__(stored, request.options)
        self._sheet = request.options.sheet
        self._expected = expected_keys(request).union(LABEL_NAMES, TEXT_NAMES)
        inputs = request.known.inputs if request.known else ()
        texts = request.columns("text") + [one.name for one in inputs if one.role == "text"]
        self._text_keys = {*map(column_key, texts), *TEXT_NAMES}

    @cached_property
    def _document(self) -> Any:
        """The file's one JSON value, or None if it has one on each line."""
        with self.opened() as (text, _):
            content = ""
            while not content.strip() and (line := text.readline(MAX_LINE_CHARACTERS)):
                content = line
            rest = text.read(4_096)
            is_one_of_many = rest.strip() and isinstance(_parsed(content), dict)
            if is_one_of_many or not content.lstrip().startswith(("[", "{")):
                return None
            content += rest + text.read(MAX_JSON_CHARACTERS + 1 - len(content) - len(rest))
        if len(content) > MAX_JSON_CHARACTERS:
            raise PerdureError(
                f"{self.name} is longer than the limit of {MAX_JSON_CHARACTERS:,} characters for "
                "one JSON value. Save it as JSON Lines, which may have any length."
            )
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            raise PerdureError(
                f"{self.name} is not one whole JSON object or array ({error})."
            ) from error

    @cached_property
    def _array(self) -> list[Any] | None:
        if not isinstance(document := self._document, dict):
            return cast("list[Any] | None", document)
        keys, values = set(map(column_key, document)), list(document.values())
        names, rows = document.get("columns"), document.get("data")
        if _are(names, str) and _are(rows, list):  # pandas, split
            return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
        if not values or ("annotations" in keys and _is_task(document)):
            return [document]
        if keys & self._expected and not self._sheet:
            if all(isinstance(value, list) for value in values):
                return from_columns(document)
            if all(isinstance(value, dict) for value in values):  # pandas, by column and index
                return [{key: document[key].get(row) for key in document} for row in values[0]]
            if keys & self._text_keys or not any(map(_is_table, values)):
                return [document]
        if all(_are(value, str) for value in values):
            return [{"label": name, "text": texts} for name, texts in document.items()]
        tables = dict(_tables_in(document))
        if self._sheet and self._sheet not in tables:
            raise unknown("key of a table", self._sheet, tables)
        if not self._sheet and len(tables) > 1:
            raise PerdureError(
                f"{self.name} holds several tables: {listed([*map(repr, tables)])}. Give --sheet "
                "to choose one."
            )
        return tables[self._sheet] if self._sheet else next(iter(tables.values()), [document])

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        array = self._array
        for number, item in enumerate(self.text_lines() if array is None else array, 1):
            if array is not None:
                self.done = number / len(array)
            elif not item.strip():
                continue
            if not isinstance(record := _parsed(item) if array is None else item, dict):
                raise PerdureError(
                    f"Row {number} of {self.name} is not one whole JSON object. Give an object for "
                    'each example, such as {"text": "Hello", "label": "greeting"}: one on each '
                    "line, or all in one array."
                )
            yield number, record

    def _key_of_texts(self, record: dict[str, Any]) -> str | None:
        """Where a record that stands for a class lists its examples."""
        own = [key for key in record if column_key(key) in self._text_keys]
        if any(isinstance(record[key], str) for key in own):
            return None
        # Outside a wrapper, a list under `text` is more often one text's words.
        keys = own if isinstance(self._document, dict) else []
        keys += [key for key in record if column_key(key) in _LISTS_OF_TEXTS]
        return next((key for key in keys if _are(record[key], str)), None)

    def _records(self) -> Iterator[tuple[int, Keyed]]:
        """A row for each object, annotation of a task, or text in a class's list."""
        first = [record for _, record in islice(self._objects(), _RECORDS_FOR_HEADER)]
        are_tasks = bool(first) and all(map(_is_task, first))
        listed_key = self._key_of_texts(first[0]) if first else None
        answers: set[str] = set()
        if are_tasks:
            annotations = chain.from_iterable(task.get("annotations", ()) for task in first)
            answers = {key for annotation in annotations for key in _choices(annotation)}
            self.not_inputs |= answers
            self.label = min(answers) if len(answers) == 1 else None
        elif listed_key:  # The other keys describe the class, not the example.
            self.not_inputs |= {key for record in first for key in record} - {listed_key}
            self.label = next((key for key in _CLASS_KEYS if key in first[0]), None)
        last = 0
        for number, record in self._objects():
            rows: list[Keyed] = [record]
            if are_tasks and _is_task(record):
                rows = _annotated(record, answers)
            elif listed_key and isinstance(texts := record.get(listed_key), list):
                rows = [record | {listed_key: text} for text in texts]
            for row in rows:
                yield (last := max(last + 1, number)), row

    def lines(self) -> Lines:
        columns = _key_spellings(row for _, row in islice(self._records(), _RECORDS_FOR_HEADER))
        yield NAMES_ROW, [spellings[0] for spellings in columns]
        keys, said = set(chain.from_iterable(columns)), False
        for number, record in self._records():
            if not said and (late := [key for key in record if key not in keys]):
                said = True
                warnings.warn(
                    f"Skipped keys that the first {_RECORDS_FOR_HEADER:,} rows of {self.name} "
                    f"lack, such as {late[0]!r} in row {number}.",
                    PerdureWarning,
                    stacklevel=2,
                )
            yield number, _values(record, columns)


def _parsed(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _are(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _is_table(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _tables_in(wrapper: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """The lists of objects in a wrapper, or one level further in, by their keys."""
    inner = (value.items() for value in wrapper.values() if isinstance(value, dict))
    return ((key, value) for key, value in chain(wrapper.items(), *inner) if _is_table(value))


def _is_task(record: Keyed) -> bool:
    """Whether it is a task of Label Studio."""
    is_new = record.keys() <= {"id", "data", "meta", "predictions"}
    return isinstance(record.get("data"), dict) and (
        is_new or _are(record.get("annotations"), dict)
    )


def _choices(annotation: Any) -> dict[str, list[str]]:
    """The names chosen in an annotation, for each question that it answers."""
    results = annotation.get("result") if isinstance(annotation, dict) else None
    return {
        str(result.get("from_name", "annotations")): names
        for result in (results if isinstance(results, list) else ())
        if isinstance(result, dict) and (names := chosen_names(result.get("value"))) is not None
    }


def _annotated(task: Keyed, answers: Collection[str]) -> list[Keyed]:
    """A task as the rows of Label Studio's flat exports: one for each annotation that counts."""
    done = [
        one
        for one in task.get("annotations", ())
        if _choices(one) and not (one.get("was_cancelled") or one.get("skipped"))
    ]
    row = {"id": task.get("id"), **task["data"], **dict.fromkeys(sorted(answers))}
    return [
        row | _choices(one) | {"annotation_id": one.get("id"), "lead_time": one.get("lead_time")}
        for one in [one for one in done if one.get("ground_truth")] or done or [{}]
    ]


class ArffFile(TextFile):
    """Weka's format, whose last attribute is the class by custom."""

    def lines(self) -> Lines:
        # SciPy's reader takes neither texts nor sparse rows, and holds the whole file.
        import arff

        try:
            lines = (_ARFF_DATE.sub(r"\1 string", line) for line in self.text_lines())
            content = arff.load(lines, return_type=arff.DENSE_GEN)
            kinds = dict(content["attributes"])
            self.categories = {name for name, kind in kinds.items() if isinstance(kind, list)}
            if kinds and kinds[last := [*kinds][-1]] not in ("NUMERIC", "REAL"):
                self.label = last
            yield NAMES_ROW, list(kinds)
            yield from enumerate(content["data"], 1)
        except PerdureError:
            raise
        except (arff.ArffException, ValueError, TypeError, IndexError, OverflowError) as error:
            cause = str(error).removesuffix(".").removesuffix(", at line -1")[:200]
            raise PerdureError(
                f"{self.name} is not ARFF with numeric, nominal and string attributes ({cause})."
            ) from error
