"""A model gets an encoder that reads its language, and reads a long text whole."""

import warnings

import numpy as np
import pytest

from inputs.samples import read
from inputs.tiny_encoders import WORDS, text_folder
from perdure import Model
from perdure.encoders import featuriser, loading
from perdure.errors import PerdureError, PerdureWarning

ENGLISH = ["where is my card", "my card is lost", "transfer my money", "where is the money"]
GERMAN = [
    "Wo ist meine neue Karte?",
    "Ich habe meine Karte verloren",
    "Bitte überweisen Sie das Geld",
    "Wann kommt meine Überweisung an?",
]
THAI = ["บัตรของฉันอยู่ที่ไหน", "ฉันทำบัตรหาย", "โอนเงินให้ฉัน", "เงินอยู่ที่ไหน"]
JARGON = ["Logitech MX Keys Mini", "Nike Air Zoom Pegasus 39", "npm ERR! errno 1", "Hans Mueller"]
LABELS = ["card", "card", "money", "money"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    words = {"english": ["because"], "multilingual": ["because", "nicht"]}
    return [str(text_folder(tmp_path_factory.mktemp(n), 0, WORDS + words[n])) for n in words]


@pytest.fixture
def defaults(folders, monkeypatch):
    monkeypatch.setattr(loading, "DEFAULT_TEXT_ENCODER", folders[0])
    monkeypatch.setattr(featuriser, "MULTILINGUAL_ENCODER", folders[1])
    return folders


@pytest.mark.parametrize(
    ("texts", "language"),
    [
        (ENGLISH, None),
        (JARGON, None),
        ([*ENGLISH, GERMAN[0]], None),
        (GERMAN, "de"),
        (THAI[:1], "th"),
        (ENGLISH * 5 + GERMAN, "de"),
    ],
)
def test_the_first_lesson_picks_an_encoder_and_says_so(defaults, texts, language):
    got = read(texts, labels=["x"] * len(texts))
    assert got.description.encoder.name == defaults[bool(language)]
    assert (f"(most are in {language!r})" in got.said) == bool(language)


def test_the_names_of_classes_pick_it_too(defaults):
    model = Model(width=32)
    with pytest.warns(PerdureWarning, match="not in English"):
        model.learn(classes=["Reisen", "Gesundheit", "Unterhaltung", "Wissenschaft_und_Technik"])
    assert model.description.encoder.name == defaults[1]


def test_a_lesson_that_cannot_be_read_is_refused_but_not_a_stray_text(defaults):
    model = Model(width=32)
    model.learn(ENGLISH, LABELS)
    for foreign in (GERMAN, THAI):
        with pytest.raises(PerdureError, match=r"reads only English\. `perdure upgrade MODEL"):
            model.learn(foreign, LABELS)
    assert model.state.examples == 4
    with warnings.catch_warnings(action="error"):
        model.learn(GERMAN[:1], LABELS[:1])
        model.learn([*ENGLISH[1:], GERMAN[1]], [*LABELS[1:], "card"])
        assert len(model.predict(GERMAN)) == 4
    with pytest.warns(PerdureWarning, match="reads only English"):
        model.learn(GERMAN, LABELS, encoder=defaults[0])
    assert model.state.examples == 8


def test_a_named_encoder_is_kept_and_a_multilingual_one_takes_anything(defaults):
    assert "reads only English" in read(GERMAN, labels=LABELS, encoder=defaults[0]).said
    assert not read(GERMAN, labels=LABELS, encoder=defaults[1]).said


def test_a_long_text_is_a_weighted_mean_of_its_sentences(text_encoder):
    reader = loading.load_text_encoder(text_encoder).read
    sentences = ["where is my card?", "the cafe is lost.", "x.", "transfer my money,", "my card"]
    text = "{} {} {} {}\n{}".format(*sentences) + "\n\nmy card" * 9
    vectors, sizes = reader.run(sentences, ""), [len(sentence) for sentence in sentences]
    mean = 0
    for at, vector in enumerate(vectors):
        distance = min(sum(sizes[:at]), sum(sizes[at + 1 :]))
        crowding = sum(max(vector @ other, 0) for other in vectors)
        mean += (1 + 3 * np.exp(-distance / 50)) * sizes[at] / crowding * vector
    np.testing.assert_allclose(reader([text])[0], mean / np.linalg.norm(mean), atol=1e-5)
    short = ". ".join(sentences[:2])
    np.testing.assert_allclose(reader([text, short])[1:], reader.run([short], ""), atol=1e-6)


def test_every_part_of_a_text_counts_up_to_the_limit(text_encoder):
    def features(text):
        return read([text], label_use="ignored", encoder=text_encoder)

    random = np.random.default_rng(0)
    words = random.choice(WORDS, 150).tolist()
    whole = features(" ".join(words))
    assert not whole.said
    for at in (0, *random.integers(150, size=5), 149):
        changed = features(" ".join([*words[:at], "zebra", *words[at + 1 :]]))
        assert np.abs(changed.features - whole.features).max() > 1e-4
    filler = "my card. " * 1_200
    first, second = (features(f"{filler}{middle}. {filler}") for middle in ("cafe", "lost"))
    np.testing.assert_array_equal(first.features, second.features)
    assert "first and last 10,000 characters" in first.said
