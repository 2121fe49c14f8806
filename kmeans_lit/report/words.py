"""The words that set each cluster's texts apart from all texts, in any language."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from zlib import crc32

import numpy as np
import regex
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

WORDS, CANDIDATES = 8, 40  # for a cluster
WEAKEST = 0.15  # of the best score. Below it, words are mostly there by chance.
BUCKETS = 2**22
MOSTLY, LONGEST_PHRASE = 0.75, 16
STOP_WORDS = ENGLISH_STOP_WORDS - {"amount", "bill", "fire", "interest", "mill", "system"}  # these can be topics

# Chinese, and Thai and its neighbors, have no spaces, so their terms are overlapping pieces of two or three letters.
# In Japanese a change of script stands in for a space. Hiragana within a sentence is grammar, as is Chinese 的.
_HAN, _THAI = r"[^\P{Han}的]", r"\p{Line_Break=Complex_Context}"
_UNSPACED = regex.compile(f"{_HAN}|{_THAI}")
_PIECE = regex.compile(rf"{_HAN}{{2}}|\b{_HAN}\b|(?:(?=\pL){_THAI}\pM*+){{3}}")
_SPACED = rf"[^\W\p{{Han}}\p{{Hiragana}}\p{{Katakana}}ー{_THAI}]"
_WORD = regex.compile(rf"(?=[\d_]*+{_SPACED}){_SPACED}{{2,40}}|[\p{{Katakana}}ー]{{2,40}}|\b\p{{Hiragana}}{{2,8}}\b")


class Corpus:
    """Counts how many texts have each term. Terms are hashed, so that a growing vocabulary takes no more memory."""

    def __init__(self) -> None:
        self.counts, self.texts, self.terms = np.zeros(BUCKETS, np.int64), 0, 0

    def add(self, text: str) -> str:
        """Count a text, and return its different terms, with spaces between them."""
        text = unicodedata.normalize("NFC", text).lower()
        pieces = [] if text.isascii() else _PIECE.findall(text, overlapped=True)
        terms = {*_WORD.findall(text), *pieces} - STOP_WORDS
        np.add.at(self.counts, _buckets(terms), 1)
        self.texts, self.terms = self.texts + 1, self.terms + len(terms)
        return " ".join(terms)

    def candidates(self, texts: Sequence[str], terms: Sequence[str]) -> dict[str, float]:
        """Score the words that more of a cluster's texts have than would by chance. The best come first."""
        counted = Counter(chain.from_iterable(map(str.split, terms)))
        repeated = sorted(term for term, count in counted.items() if count >= min(2, len(texts)))
        share = max(len(texts) / self.texts, counted.total() / max(1, self.terms))  # long texts have more of any word
        counts, expected = np.array([counted[term] for term in repeated]), share * self.counts[_buckets(repeated)]
        scores = counts**0.75 * np.log(counts / expected)  # a power of 1 favors filler, and one of 0.5 oddities
        best = np.argsort(-scores, kind="stable")[:CANDIDATES]
        found: dict[str, float] = {}
        whole = unused = unicodedata.normalize("NFC", " ".join(texts))
        for at in best[scores[best] > WEAKEST * scores.max(initial=0)]:
            if _UNSPACED.match(word := repeated[at]):
                if unused.count(word) <= whole.count(word) / 2:  # it lies mostly within or between better words
                    continue
                word = _completed(word, unused)
                unused = unused.replace(word, " ")
            if not {word + "s", word.removesuffix("s")} & found.keys():
                found[word] = float(scores[at])
        return found


def telling_words(clusters: dict[int, dict[str, float]]) -> dict[int, list[str]]:
    """Choose among each cluster's candidates. A word that many share, as one language's "the" is, tells less."""
    uses = Counter(chain.from_iterable(clusters.values()))
    weights = {word: math.log1p(len(clusters) / count) for word, count in uses.items()}
    return {at: sorted(own, key=lambda word: -own[word] * weights[word])[:WORDS] for at, own in clusters.items()}


def _buckets(terms: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(crc32, map(str.encode, terms)), np.int64) % BUCKETS


def _completed(piece: str, text: str) -> str:
    """Grow a piece of unspaced text into a word, by the letters that mostly stand beside it."""
    while len(piece) < LONGEST_PHRASE:
        between = text.split(piece)
        longer = Counter(piece + after[0] for after in between[1:] if _UNSPACED.match(after))
        longer.update(before[-1] + piece for before in between[:-1] if _UNSPACED.match(before[-1:]))
        if max(longer.values(), default=0) < max(2, MOSTLY * (len(between) - 1)):
            break
        piece = longer.most_common(1)[0][0]
    return piece
