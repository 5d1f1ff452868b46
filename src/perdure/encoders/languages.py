"""Whether a lesson's texts are in a language that its encoder reads."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_WORD = re.compile(r"[^\W\d_]+")
_FOREIGN_WORDS = ("nicht", "porque", "pourquoi", "ikke", "tidak", "jest", "очень", "потому")
_FAMILIAR_SHARE = 0.8
_SAMPLE_BYTES, _SAMPLE_CHARACTERS = 100, 200
# Foreign prose leads English by over 1 nat for each byte. Names, jargon and logs stay under 0.6.
# A few bytes can lead by chance, so some nats are asked on top.
_LEAD, _DOUBT = 0.8, 10


def reads_only_english(tokeniser: Any) -> bool:
    """Whether it has a token for an English word, but for none of other languages' commonest."""

    def is_token(word: str) -> bool:
        marked = (mark + word for mark in ("", "Ġ", "▁"))  # How tokenisers spell a space.
        return any(tokeniser.token_to_id(token) is not None for token in marked)

    return bool(tokeniser) and is_token("because") and not any(map(is_token, _FOREIGN_WORDS))


def foreign_texts(tokeniser: Any, texts: Sequence[str], fewest: float) -> Counter[str]:
    """How many of the texts are in each language but English, by its ISO 639 code.

    With under `fewest` in all, it gives none. Only those with words that the English `tokeniser`
    must spell out are looked at. Short ones are judged together, since a word or two says little.
    """
    samples: list[list[str]] = []
    for text in texts:
        start = max(len(text) - _SAMPLE_CHARACTERS, 0) // 2
        words = _WORD.findall(text[start : start + _SAMPLE_CHARACTERS])
        pieces = Counter(
            tokeniser.encode(words, is_pretokenized=True, add_special_tokens=False).word_ids
        )
        familiar = sum(word.isascii() and pieces[at] == 1 for at, word in enumerate(words))
        if familiar < _FAMILIAR_SHARE * len(words):
            if not samples or len(" ".join(samples[-1]).encode()) >= _SAMPLE_BYTES:
                samples.append([])
            samples[-1].append(text[start : start + _SAMPLE_CHARACTERS].replace("_", " "))
    found: Counter[str] = Counter()
    if sum(map(len, samples)) < fewest:  # The detector takes a second to load.
        return found

    import py3langid

    for sample in samples:
        ranking = py3langid.rank(joined := " ".join(sample))
        language, score = ranking[0]
        if score - dict(ranking)["en"] > _DOUBT + _LEAD * len(joined.encode()):
            found[language] += len(sample)
    return found if found.total() >= fewest else Counter()
