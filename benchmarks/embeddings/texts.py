"""Real English to embed. How much a quantized model loses depends on the text."""

import random
import re
from pydoc_data.topics import topics

_MOST_WORDS = 150


def texts(count: int) -> list[str]:
    """Differing texts from Python's own manual: sentences, and every eighth a whole paragraph."""
    blocks = {
        " ".join(block.split())
        for topic in topics.values()
        for block in topic.split("\n\n")
        if re.fullmatch(r"[A-Z].*\.", block, re.DOTALL) and len(block.split()) <= _MOST_WORDS
    }
    parts = {part for block in blocks for part in re.split(r"(?<=\.) (?=[A-Z])", block)}
    seeded = random.Random(0)
    sentences = seeded.sample(sorted(parts), count)
    paragraphs = iter(seeded.sample(sorted(blocks - parts), count // 8))
    return [next(paragraphs) if n % 8 == 7 else text for n, text in enumerate(sentences)]
