"""Real English to embed and to rerank. How much a quantized model loses depends on the text."""

import random
import re
from pydoc_data.topics import topics

_MOST_WORDS = 150


def texts(count: int) -> list[str]:
    """Differing texts from Python's own manual: sentences, and every eighth a whole paragraph."""
    blocks = set(_paragraphs())
    parts = {part for block in blocks for part in re.split(r"(?<=\.) (?=[A-Z])", block)}
    seeded = random.Random(0)
    sentences = seeded.sample(sorted(parts), count)
    paragraphs = iter(seeded.sample(sorted(blocks - parts), count // 8))
    return [next(paragraphs) if n % 8 == 7 else text for n, text in enumerate(sentences)]


def pairs(queries: int, per_query: int) -> list[tuple[str, str]]:
    """Queries of 4 to 12 words, each with passages of 1 to 3 paragraphs, the first its source."""
    paragraphs, seeded = list(dict.fromkeys(_paragraphs())), random.Random(0)
    found = []
    for _ in range(queries):
        starts = seeded.sample(range(len(paragraphs)), per_query)
        passages = [" ".join(paragraphs[at : at + seeded.randint(1, 3)]) for at in starts]
        query = " ".join(passages[0].split()[: seeded.randint(4, 12)])
        found += [(query, passage) for passage in passages]
    return found


def _paragraphs() -> list[str]:
    return [
        " ".join(block.split())
        for topic in topics.values()
        for block in topic.split("\n\n")
        if re.fullmatch(r"[A-Z].*\.", block, re.DOTALL) and len(block.split()) <= _MOST_WORDS
    ]
