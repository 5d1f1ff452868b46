"""The words, regions, columns and taught rows behind an answer."""

from html.parser import HTMLParser

import numpy as np
import pytest
from inputs import tiny_encoders
from PIL import Image

from perdure.analysis import explain
from perdure.errors import PerdureError
from perdure.model import Model
from perdure_runtime.features import TextReader
from teaching.lessons import WIDTH, blobs, parsed, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")
FILLERS = ["where", "is", "my", "the"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(tiny_encoders.text_folder(tmp_path_factory.mktemp("encoder")))


def sheet(rows=30):
    """Each class has one word of its own, anywhere among others."""
    random, labels = np.random.default_rng(0), ["card", "money", "cafe"] * rows
    words = (random.permutation([label, *random.choice(FILLERS, 4)]) for label in labels)
    return list(dict(zip(map(" ".join, words), labels, strict=True)).items())


@pytest.fixture
def model(encoder):
    model = Model(width=WIDTH)
    model.learn(*map(list, zip(*sheet(), strict=True)), encoder=encoder)
    return model


def lead(model, inputs, one):
    source = model.read(inputs, use="ignored")
    margins = model.state.margins(source.featurise(next(source.rows())))
    return margins[:, model.classes.index(one.best)] - margins[:, model.classes.index(one.rival)]


def test_a_words_weight_is_what_the_lead_loses_without_it(model):
    (one,) = model.explain(["Money, is my money the  money?"])
    (word,) = (reason for reason in one.reasons if reason.name == "Money")
    assert word.spans == ((0, 5), (13, 18), (24, 29))
    assert len(one.reasons) == 4
    whole, without = lead(model, ["Money, is my money the money?", ", is my the ?"], one)
    assert word.weight == pytest.approx(whole - without, abs=1e-4)


@pytest.mark.parametrize("words", [100, 400])
def test_a_long_text_is_encoded_under_25_times_over(words, model, monkeypatch):
    others = [f"{a}{b}" for a in "abcdefghijklmnopqrst" for b in "abcdefghijklmnopqrst"][:words]
    text, read, encode = " ".join([*others, "money"]), [], TextReader.__call__
    monkeypatch.setattr(TextReader, "__call__", lambda x, t: read.extend(t) or encode(x, t))
    (one,) = model.explain([text])
    assert [text[slice(*x.spans[0])] for x in one.reasons] == [x.name for x in one.reasons] != []
    assert sum(map(len, read)) < 25 * len(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Can't pay $5.50 — e-mail a@b.co!", ["Can't", "pay", "5.50", "e-mail", "a@b.co"]),
        ("मेरा कार्ड कहाँ है?", ["मेरा", "कार्ड", "कहाँ", "है"]),
        ("我的卡丢了。PIN", ["我的", "卡丢", "了", "PIN"]),
        ("บัตรหาย", ["บัต", "รห", "าย"]),
    ],
)
def test_words_are_found_in_any_script(text, words):
    assert explain._WORD.findall(text) == words


def test_the_column_that_decides_is_named(perdure, tmp_path):
    random = np.random.default_rng(0)
    rows = [[*random.normal(100, 9, 2), random.choice(["x", "y", "z"])] for _ in range(300)]
    labelled = (
        [*row, "z" if row[2] == "z" else "big" if row[0] > 100 else "small"] for row in rows
    )
    write_rows(tmp_path / "a.csv", [["size", "noise", "kind", "label"], *labelled])
    perdure("learn", "m", "a.csv")
    write_rows(tmp_path / "q.csv", [["size", "noise", "kind"], [103, 115, "x"], [100, 80, "z"]])
    found = parsed(perdure("explain", "m", "q.csv").out)
    assert list(found[0]) == ["size", "noise", "kind", "label", "confidence", "because"]
    named = [(row["label"], row["because"].split("|")[0]) for row in found]
    assert named == [("big", "size"), ("z", "kind")]


def test_the_region_that_decides_is_named(tmp_path):
    def picture(colour, place):
        pixels = np.full((56, 56, 3), 128, np.uint8)
        y, x = (14 * n for n in divmod(place, 4))
        pixels[y : y + 14, x : x + 14] = colour
        return Image.fromarray(pixels)

    model, colours = Model(width=WIDTH), {"red": (255, 0, 0), "blue": (0, 0, 255)}
    pictures = [picture(colour, place) for colour in colours.values() for place in range(16)]
    encoder = str(tiny_encoders.transformers_folder(tmp_path / "encoder"))
    model.learn(pictures, np.repeat(list(colours), 16), encoder=encoder)
    found = model.explain(pictures[3:5], examples=pictures).kept()
    assert [one.because[0] for one in found] == ["top right", "upper left"]
    assert next(iter(found)).reasons[0].box == (0.75, 0, 1, 0.25)
    found.write_html(tmp_path / "why.html")
    assert (tmp_path / "why.html").read_text().count("data:image/jpeg") == 2 * (1 + 3)


def test_an_examples_weight_is_what_the_lead_loses_when_it_is_undone():
    x, y = blobs(dict.fromkeys("abc", 100), spread=3)
    model, query = Model(width=WIDTH), blobs({"b": 1}, 1, spread=3)[0]
    model.learn(x, y)
    model.drop("a")
    (one,) = model.explain(query, examples=np.vstack([query, x, x]))
    assert len({example.row for example in one.examples}) == 3
    for example in one.examples:
        without = model.holding(model.state)
        without.undo(x[[example.row - 1]])
        lost = lead(model, query, one) - lead(without, query, one)
        assert (example.label, example.weight) == (
            y[example.row - 1],
            pytest.approx(*lost, rel=0.1),
        )
    with pytest.raises(PerdureError, match="no record of any row"):
        model.explain(query, examples=query)


def test_a_wrong_label_is_shown_and_text_stays_text(model, perdure, tmp_path):
    planted = "=lost <script>transfer</script> &amp;"
    model.learn([planted], ["<b>"])
    model.save("m")
    write_rows(tmp_path / "all.csv", [["text"], *([text] for text, _ in sheet()), [planted]])
    write_rows(tmp_path / "q.csv", [["id", "text"], [1, planted], [2, ""]])
    command = ("explain", "m", "q.csv", "--text", "text", "--examples", "all.csv", "--html")
    first, empty = parsed(out := perdure(*command, "why.html").out)
    assert (first["example_1"], first["example_1_label"]) == (f"'{planted}", "<b>")
    assert int(first["example_1_row"]) == len(sheet()) + 2
    assert set(empty.values()) == {"2", ""}
    parser, tags, text = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed((tmp_path / "why.html").read_text())
    assert "".join(text).count(planted) == 2
    assert not tags & {"script", "b"}
    assert perdure(*command, "why.html").out == out
    (tmp_path / "mine.html").write_text("<p>Mine")
    perdure(*command, "mine.html", refused="not a page of perdure's")
    perdure(*command, "q.csv", refused="must end in .html")


def test_several_labels_and_networks_are_explained():
    x = np.random.default_rng(0).normal(size=(300, 3))
    several, network = Model(width=WIDTH), Model("mlp", epochs=9)
    several.learn(x, [["high"] * bool(row[1] > 0) for row in x], multi_label=True)
    network.learn(x, np.where(x[:, 1] > 0, "high", "low"))
    for model, rival in ((several, None), (network, "low")):
        (one,) = model.explain(np.array([[1.0, 2, 1]]))
        assert (one.best, one.rival, one.because[0]) == ("high", rival, "1")
    with pytest.raises(PerdureError, match="Only exact"):
        list(network.explain(x[:1], examples=x))
