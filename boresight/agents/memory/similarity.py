"""Semantic text similarity, with the embedding model that document search uses."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from boresight.radio.types import FloatArray
from boresight.settings import Settings


def score_similarity(query: str, texts: Sequence[str]) -> FloatArray:
    """Return the cosine similarity of `query` to each of `texts`."""
    if not texts:
        return np.zeros(0)
    return np.asarray(embed_texts(texts) @ embed_texts([query])[0])


def embed_texts(texts: Sequence[str]) -> FloatArray:
    """Return unit vectors, (text_count, dimension)."""
    return _embed_texts(Settings().embedding_model, tuple(texts))


@lru_cache(maxsize=16)
def _embed_texts(model: str, texts: tuple[str, ...]) -> FloatArray:
    from boresight.tools.retrieval.embedding import SentenceEmbedding  # slow to import

    embedding = SentenceEmbedding(model_name=model, embed_batch_size=512)
    return np.array(embedding.get_text_embedding_batch([" ".join(t.split()) for t in texts]))
