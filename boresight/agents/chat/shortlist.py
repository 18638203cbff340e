"""Ranks the conversation agent's actions for a message, from example messages of each.

A linear classifier on sentence embeddings and character n-grams ranks them better than the nearest
example does, and tolerates typing errors.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeClassifier

from boresight.agents.memory.similarity import embed_texts
from boresight.prompts import render_prompt
from boresight.radio.types import FloatArray

REPEAT = "repeat"  # the previous action with other arguments


class RetrievedExample(NamedTuple):
    message: str
    call: str  # an action's name, and any arguments other than models and files

    @property
    def tool(self) -> str:
        return self.call.split()[0]


@cache
def load_example_bank() -> tuple[RetrievedExample, ...]:
    """Parse paragraphs of a call and the messages that ask for it, one a line."""
    paragraphs = (text.split("\n") for text in render_prompt("conversation/examples").split("\n\n"))
    return tuple(RetrievedExample(line, call) for call, *lines in paragraphs for line in lines)


@dataclass(frozen=True)
class _ActionClassifier:
    vectorizer: TfidfVectorizer
    classifier: RidgeClassifier
    features: FloatArray  # of the examples, (example_count, feature_count)


@cache
def _fit_classifier() -> _ActionClassifier:
    bank = load_example_bank()
    messages = [example.message for example in bank]
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    features = _compute_features(vectorizer.fit(messages), messages)
    classifier = RidgeClassifier().fit(features, [example.tool for example in bank])
    return _ActionClassifier(vectorizer, classifier, features)


def _compute_features(vectorizer: TfidfVectorizer, texts: list[str]) -> FloatArray:
    return np.hstack([embed_texts(texts), vectorizer.transform(texts).toarray()])


def rank_actions(message: str) -> list[tuple[RetrievedExample, float]]:
    """Return each action's most similar example and its score in about [-1, 1], the best first."""
    fitted, bank = _fit_classifier(), load_example_bank()
    features = _compute_features(fitted.vectorizer, [message])
    nearest = {
        bank[i].tool: bank[i] for i in (fitted.features @ features[0]).argsort(kind="stable")
    }
    scores = zip(
        fitted.classifier.classes_, fitted.classifier.decision_function(features)[0], strict=True
    )
    return sorted(((nearest[tool], score) for tool, score in scores), key=lambda pair: -pair[1])
