"""Files as other tools write them give the rows that their users mean."""

import csv
import json
import random
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.datasets import dump_svmlight_file

from inputs.samples import picture, read, write
from perdure.data.options import ReadOptions
from perdure.data.rows import Request
from perdure.data.sources import read_source
from perdure.errors import PerdureError

pytestmark = pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")

TEXTS = ["my card is lost", "where is the money", "it is a transfer"]
LABELS = ["card", "money", "card"]


def examples(data, **options):
    """The inputs' roles, and each usable row's first input with its label. No encoder is loaded."""
    source = read_source(data, Request(ReadOptions(**options), None, "required"))
    used = [rows.take(rows.usable) for rows in source.rows()]
    pairs = [pair for rows in used for pair in zip(rows.inputs[0], rows.labels, strict=True)]
    return [column.role for column in source.description.inputs], pairs


CLEAN = ["text"], list(zip(TEXTS, LABELS, strict=True))


def class_label(*names):
    return {"names": list(names), "_type": "ClassLabel"}


def hugging_face(path, features, **columns):
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=notes), path)
    return path


def test_class_numbers_are_read_as_each_files_own_names(tmp_path):
    features = {"topic": class_label("money", "card")}
    first = hugging_face(tmp_path / "a.parquet", features, text=[*TEXTS, "x"], topic=[1, 0, 1, -1])
    assert examples(first) == examples(pq.read_table(first)) == CLEAN
    hugging_face(tmp_path / "b.parquet", {"topic": class_label("login")}, text=["y"], topic=[0])
    for data in (tmp_path, tmp_path / "*.parquet"):
        assert examples(data)[1] == [*CLEAN[1], ("y", "login")]


@pytest.mark.parametrize("kind", ["List", "Sequence"])
def test_lists_of_class_numbers_are_names_and_other_classes_are_no_input(tmp_path, kind):
    names = class_label("a", "b")
    features = {"labels": {"feature": names, "_type": kind}, "coarse": names}
    columns = {"text": TEXTS, "labels": [[0, 1], [], [1]], "coarse": [0, 0, 1]}
    roles, pairs = examples(
        hugging_face(tmp_path / "t.parquet", features, **columns), multi_label=True
    )
    assert (roles, [label for _, label in pairs]) == (["text"], [("a", "b"), (), ("b",)])


def test_pictures_inside_parquet_are_read_and_their_bytes_never_shown(tmp_path):
    contents = [picture(tmp_path / f"{at}.png", at).read_bytes() for at in range(2)]
    held = [{"bytes": content, "path": None} for content in contents]
    sounds = [{"bytes": b"RIFF\xff\0", "path": None}] * 2
    for column in (held, contents):
        path = hugging_face(
            tmp_path / "t.parquet", {}, image=column, sound=sounds, label=["x", "y"]
        )
        assert examples(path) == (["image"], [(contents[0], "x"), (contents[1], "y")])
    with pytest.raises(PerdureError, match=r"holds 'a picture of [\d,]+ bytes'"):
        examples(path, number="image")


def test_a_data_set_in_memory_and_its_own_files_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    names = datasets.ClassLabel(names=["money", "card"])
    kinds = {"text": datasets.Value("string"), "label": names, "tags": [names]}
    paths = [str(picture(tmp_path / f"{at}.png", at)) for at in range(3)]
    columns = {"text": TEXTS, "label": [1, 0, 1], "tags": [[0, 1], [], [1]], "image": paths}
    data = datasets.Dataset.from_dict(
        columns, datasets.Features(kinds | {"image": datasets.Image()})
    )
    data.to_parquet(path := tmp_path / "t.parquet")
    for form in (data, data.with_format("numpy"), path):
        assert examples(form) == (["text", "image"], CLEAN[1])
        assert examples(form, label="tags", multi_label=True)[1][0][1] == ("card", "money")
    assert examples(data.select([2, 1]))[1] == CLEAN[1][:0:-1]
    with pytest.raises(PerdureError, match=r"one split .* 'train'"):
        examples(datasets.DatasetDict(train=data))


def test_only_folders_below_the_given_one_are_partitions(tmp_path):
    root = tmp_path / "label=v2" / "run=3"
    frame = pd.DataFrame({"a": [1.0, 2], "label": ["x y", "007"]})
    frame.to_parquet(root, partition_cols=["label"])
    got = read(root)
    assert (got.header, got.labels) == (("a", "label"), ["007", "x y"])
    frame.to_parquet(root / "whole.parquet")
    assert read(root / "whole.parquet").cells == [["1", "x y"], ["2", "007"]]


def test_training_and_test_files_are_not_one_lesson(tmp_path):
    for name in ("train-00000-of-00001", "test-00000-of-00001"):
        hugging_face(tmp_path / "data" / f"{name}.parquet", {}, a=[1], label=[name[:5]])
    with pytest.raises(PerdureError, match=r"test and train .*train\*\.parquet"):
        read(tmp_path)
    assert read(tmp_path / "**" / "train*.parquet").labels == ["train"]


def test_a_frames_parquet_file_has_the_frames_roles(tmp_path):
    wait = pd.to_timedelta([1, 2], unit="s")
    frame = pd.DataFrame({"zip": pd.Categorical([10, 20]), "wait": wait, "label": ["x", "y"]})
    frame["n"] = np.float32([0.1, 2])
    frame.to_parquet(path := tmp_path / "t.parquet")
    stored, held = read(path), read(frame)
    assert stored.roles == held.roles == {"zip": "category", "n": "number"}
    assert stored.identities == held.identities
    assert held.features[:, -1].tolist() == [0.1, 2]


def annotation(*choices, **more):
    result = {"from_name": "topic", "type": "choices", "value": {"choices": list(choices)}}
    return {"id": 5, "lead_time": 2.5, "result": [result] if choices else [], **more}


TASKS = [
    [annotation("card"), annotation("money", was_cancelled=True)],
    [annotation("card"), annotation("money", ground_truth=True)],
    [annotation("card"), annotation("money")],
    [annotation(was_cancelled=True)],
    [],
]


@pytest.mark.parametrize("options", [{}, {"label": "topic"}, {"label": "annotations"}])
def test_label_studios_tasks_give_the_annotations_that_count(tmp_path, options):
    guess = [annotation("login")]
    tasks = [
        {
            "id": at,
            "data": {"text": text, "topic": "old"},
            "annotations": done,
            "predictions": guess,
        }
        for at, (text, done) in enumerate(zip([*TEXTS, "a", "b"], TASKS, strict=True))
    ]
    path = write(tmp_path / "export.json", json.dumps(tasks))
    with pytest.warns(match=r"no label yet \(2\)"):
        assert examples(path, **options) == (["text"], [*CLEAN[1], (TEXTS[2], "money")])


def test_tasks_that_nobody_has_seen_yet_are_rows_to_answer(tmp_path):
    path = write(tmp_path / "tasks.json", json.dumps([{"data": {"text": one}} for one in TEXTS]))
    source = read_source(path, Request(ReadOptions(), None, "ignored"))
    assert next(source.rows()).inputs == (TEXTS,)


def flat_export(path, column, cells, answers):
    tool = {"annotator": 1, "created_at": "2025-01-02T03:04:05Z", "agreement": 50}
    rows = [
        {column: cell, "id": at, "choice": answer, "annotation_id": at, "lead_time": at / 3} | tool
        for at, (cell, answer) in enumerate(zip(cells, answers, strict=True))
    ]
    if path.suffix == ".json":
        return write(path, json.dumps(rows, indent=2))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted(rows[0]), quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(
            row | {"choice": c if isinstance(c := row["choice"], str | None) else json.dumps(c)}
            for row in rows
        )
    return path


@pytest.mark.parametrize("name", ["min.json", "export.csv"])
def test_label_studios_flat_exports_are_read_without_its_own_columns(tmp_path, name):
    path = flat_export(tmp_path / name, "text", [*TEXTS, "skipped"], [*LABELS, None])
    with pytest.warns(match=r"labelling tool's own columns.*'lead_time'"):
        assert examples(path) == CLEAN
    answers = ["a", {"choices": ["a", "b"]}, [{"taxonomy": [["a", "c"]]}]]
    _, pairs = examples(flat_export(path, "text", TEXTS, answers), multi_label=True)
    assert [label for _, label in pairs] == [("a",), ("a", "b"), ("a/c",)]


@pytest.mark.parametrize(
    ("cell", "file"),
    [
        ("/data/upload/1/0c0ffee0-p.png", "upload/0c0ffee0-p.png"),
        ("/data/upload/1/0c0ffee0-p.png", "media/upload/1/0c0ffee0-p.png"),
        ("/data/upload/1/0c0ffee0-p.png", "originals/p.png"),
        ("/data/local-files/?d=set/a%20b/p.png", "set/a b/p.png"),
    ],
)
def test_label_studios_pictures_are_found_or_the_lesson_is_refused(tmp_path, cell, file):
    path = flat_export(tmp_path / "export.csv", "image", [cell], ["red"])
    with pytest.raises(PerdureError, match=r"names of pictures in the column 'image'"):
        examples(path)
    found = picture(tmp_path / file)
    assert examples(path) == (["image"], [(found, "red")])


BY_CLASS = {"card": TEXTS[::2], "money": TEXTS[1:2]}
FRAME = pd.DataFrame({"text": TEXTS, "label": LABELS})


@pytest.mark.parametrize(
    "document",
    [
        {"intents": [{"tag": k, "patterns": v, "reply": "Hi " + k} for k, v in BY_CLASS.items()]},
        {"version": 2, "data": {"rows": FRAME.to_dict("records")}},
        [{"intent": name, "examples": texts} for name, texts in BY_CLASS.items()],
        BY_CLASS,
        *(json.loads(FRAME.to_json(orient=orient)) for orient in ("columns", "split")),
        FRAME.to_dict("list"),
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_a_table_is_found_inside_json(tmp_path, document, indent):
    roles, pairs = examples(write(tmp_path / "t.json", json.dumps(document, indent=indent)))
    assert (roles, sorted(pairs)) == (["text"], sorted(CLEAN[1]))


def test_several_tables_in_json_ask_which_and_one_record_is_no_wrapper(tmp_path):
    rows = FRAME.to_dict("records")
    path = write(tmp_path / "t.json", json.dumps({"train": rows, "test": rows[:1]}))
    with pytest.raises(PerdureError, match=r"'train', 'test'. Give --sheet"):
        examples(path)
    assert examples(path, sheet="train") == CLEAN
    write(path, json.dumps(rows[0] | {"entities": [{"start": 3}], "phrases": ["my card"]}))
    assert examples(path)[1] == CLEAN[1][:1]


def test_a_repeated_column_name_is_refused_only_when_asked_for(tmp_path):
    rows = "".join(f"{text},{label},seen,\n" for text, label in CLEAN[1])
    path = write(tmp_path / "t.csv", "Summary,Team,Comment,Comment\n" + rows)
    assert examples(path, label="Team") == examples(path, label="Team", ignore="Comment") == CLEAN
    with pytest.raises(PerdureError, match="2 columns named 'Comment'"):
        examples(path, label="Team", text="Comment")


@pytest.mark.parametrize(
    ("header", "extra"), [("note", ["", ""]), ("about", [",a red shape", ",a blue shape"])]
)
def test_a_ragged_or_leaking_column_beside_pictures_is_left_out(tmp_path, header, extra):
    pairs = [(picture(tmp_path / f"{at}.png", at), ["red", "blue"][at % 2]) for at in range(4)]
    rows = [f"{path.name},{label}{extra[at % 2]}" for at, (path, label) in enumerate(pairs)]
    write(tmp_path / "metadata.csv", "\n".join([f"file_name,label,{header}", *rows]))
    assert examples(tmp_path) == (["image"], pairs)
    write(tmp_path / "metadata.csv", "file_name,label\n0.png,red\n1.png,blue,green\n2.png,red")
    with pytest.raises(PerdureError, match=r"Row 3 of .*metadata.csv has 3 cells"):
        examples(tmp_path)


def test_folders_of_texts_are_read_like_folders_of_pictures(tmp_path):
    for at, (text, label) in enumerate(CLEAN[1]):
        write(tmp_path / label / f"{at}.txt", f"\ufeff{text}\r\n")
    write(tmp_path / "README.md", "About")
    with pytest.warns(match="texts that are in no class folder"):
        assert examples(tmp_path) == (["text"], sorted(CLEAN[1], key=lambda pair: pair[1]))
    write(tmp_path / "card" / "old.txt", "café".encode("cp1252"))
    with pytest.raises(PerdureError, match=r"old.txt is not UTF-8.*--encoding"):
        examples(tmp_path)


def workbook(path, rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_a_workbooks_line_breaks_and_merged_cells_are_read_as_they_look(tmp_path):
    rows = [["Report"], [], ["text", "label"], ["a_x000D_\nb", "x_x000D_"], ["c"], ["d", "y"]]
    path = workbook(tmp_path / "t.xlsx", rows, "A1:B2", "B4:B5")
    assert examples(path)[1] == [("a\nb", "x"), ("c", "x"), ("d", "y")]


def test_a_formula_needs_its_stored_value_unless_it_is_left_out(tmp_path):
    path = workbook(tmp_path / "t.xlsx", [["a", "b", "label"], [1, 2, "x"], [3, "=A3+1", "y"]])
    with pytest.raises(PerdureError, match=r"formula in B3 .* no stored value"):
        read(path)
    assert read(path, ignore="b").features.tolist() == [[1], [3]]
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as saved:
        for name in old.namelist():
            saved.writestr(name, old.read(name).replace(b"</f>", b"</f><v>4</v>"))
    assert read(tmp_path / "saved.xlsx").features.tolist() == [[1, 2], [3, 4]]


def test_a_sheet_with_guarded_cells_is_taught_back(tmp_path):
    known = read(write(tmp_path / "a.csv", "+/-,label\n1,x\n")).description
    sheet = write(tmp_path / "b.csv", "'+/-,label,confidence\n2,y,0.9\n")
    assert read(sheet, known=known).features.tolist() == [[2]]
    assert examples(write(sheet, "text,label\n'@ana hi,x\n'tis,y\n"))[1] == [
        ("@ana hi", "x"),
        ("'tis", "y"),
    ]


@pytest.mark.parametrize("separator", [",", ", ", "   "])
def test_a_uci_data_file_is_read(tmp_path, separator):
    content = "1.5,a,yes\n?,b,no\n".replace(",", separator)
    got = read(write(tmp_path / "t.data", content), no_header=True, label=2)
    assert (got.roles, got.labels) == ({"0": "number", "1": "category"}, ["yes", "no"])


def test_arff_gives_its_declared_kinds_and_its_last_attribute_as_the_class(tmp_path):
    head = "% Note\n@relation r\n@attribute x real\n"
    head += "@attribute 'a b' {1,2}\n@attribute y {né,no}\n@data\n"
    got = read(write(tmp_path / "t.arff", head + "1.5,1,né\n?,2,no\n{0 3, 2 no}\n4,1,?\n"))
    assert (got.roles, got.labels) == ({"x": "number", "a b": "category"}, ["né", "no", "no"])
    np.testing.assert_array_equal(got.features[:, 0], [1.5, np.nan, 3])
    with pytest.raises(PerdureError, match=r"not ARFF.*maybe"):
        read(write(tmp_path / "t.arff", head + "1.5,1,maybe\n"))
    dated = head.replace("@attribute x", "@ATTRIBUTE 'on day' DATE yyyy-MM-dd\n@attribute x")
    assert read(write(tmp_path / "t.arff", dated + "2025-09-10,1.5,1,no\n")).roles == got.roles


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_features_keep_their_places_from_file_to_file(tmp_path, zero_based):
    x, path = np.array([[0.5, 0, 1], [0, 0.25, 0]]), tmp_path / "t.libsvm"
    dump_svmlight_file(x, [1, -1], str(path), zero_based=zero_based)
    first = read(path)
    assert (first.features.tolist(), first.labels) == (x.tolist(), ["1", "-1"])
    dump_svmlight_file(x[1:], [-1], str(path), zero_based=zero_based)
    assert read(path, known=first.description).features.tolist() == x[1:].tolist()
    assert read(write(path, "1,3 1:2\n2 1:1\n"), multi_label=True).labels == [("1", "3"), ("2",)]
    with pytest.raises(PerdureError, match="not in LIBSVM's format"):
        read(write(path, "a,label\n"))


def test_several_files_are_one_lesson_whatever_their_formats(tmp_path):
    paths = [
        write(tmp_path / "part-1.csv", "a,code,label\n1.5,0,x\n2,0,x\n4,0,x\n"),
        write(tmp_path / "part-2.csv", "Label;note;code;A\ny;n;1;3,5\n;n;1;4\ny;n;1;5\n"),
        write(tmp_path / "part-3.jsonl", '{"a": 6, "code": 1, "label": "y"}'),
    ]
    for data in (paths, [*map(str, paths)], str(tmp_path / "part-*")):
        got = read(data)
        assert got.features.tolist() == [[1.5], [2], [4], [3.5], [5], [6]]
        assert (got.header, got.cells[3]) == (
            ("a", "code", "label", "note"),
            ["3,5", "1", "y", "n"],
        )
        assert got.positions == sorted(set(got.positions))
        assert "no label yet (1): part-2.csv row 3" in got.said
    with pytest.raises(PerdureError, match=r"other.csv lacks the columns 'a'"):
        read([paths[0], write(tmp_path / "other.csv", "b,label\n1,x\n")])
    answered = read_source([str(paths[0])], Request(ReadOptions(), None, "ignored"))
    assert answered.header == ("text",)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.json", json.dumps([{"data": {"a": 1}, "annotations": [annotation("x")]}] * 2)),
        ("t.json", json.dumps({"intents": [{"tag": "x", "patterns": ["a", "b"]}]})),
        ("t.json", FRAME.to_json(orient="split")),
        ("t.arff", "@relation r\n@attribute a real\n@attribute y {x,z}\n@data\n1,x\n{0 2,1 z}\n"),
        ("t.libsvm", "+1 1:0.5 3:1\n-1 2:0.25\n"),
    ],
    ids=["tasks", "intents", "split", "arff", "libsvm"],
)
def test_mangled_files_are_read_or_refused_but_never_crash(tmp_path, name, content):
    choose, refused = random.Random(0), 0
    pieces = re.findall(r'"[^"]*"|\w+|.', content, re.DOTALL)
    others = [*pieces, "null", "[]", "{}", "1e999", "nan", "-1", '"x"', "?", ""]
    for _ in range(150):
        changed = list(pieces)
        changed[choose.randrange(len(changed))] = choose.choice(others)
        try:
            examples(write(tmp_path / name, "".join(changed)))
        except PerdureError:
            refused += 1
    assert 0 < refused < 150
