# /// script
# dependencies = ["cohere", "numpy", "openai"]
# ///
"""Answers a question from the paragraphs of a text file: `rag.py FILE QUESTION`."""

import os
import sys
from pathlib import Path

import cohere
import numpy as np
from openai import OpenAI

URL = os.environ.get("BATCHLINE_URL", "http://127.0.0.1:8000")
KEY = os.environ["BATCHLINE_API_KEY"]
openai = OpenAI(base_url=f"{URL}/v1", api_key=KEY)
reranker = cohere.ClientV2(base_url=URL, api_key=KEY)


def embed(texts):
    reply = openai.embeddings.create(model="embed", input=texts)
    return np.array([entry.embedding for entry in reply.data])


def retrieve(question, passages):
    """Return the two passages that a reranker prefers, among the five nearest by embedding."""
    similarities = embed(passages) @ embed([question])[0]
    nearest = [passages[at] for at in np.argsort(-similarities)[:5]]
    ranked = reranker.rerank(model="rerank", query=question, documents=nearest, top_n=2)
    return [nearest[result.index] for result in ranked.results]


def answer(question, sources):
    """Yield the answer's text as it is generated."""
    messages = [
        {"role": "system", "content": "Answer in one sentence, using only the notes."},
        {"role": "user", "content": "\n".join(["Notes:", *sources, "", question])},
    ]
    chunks = openai.chat.completions.create(
        model="chat", messages=messages, temperature=0, max_tokens=80, stream=True
    )
    for chunk in chunks:
        yield chunk.choices[0].delta.content or ""


if __name__ == "__main__":
    file, question = sys.argv[1:]
    paragraphs = Path(file).read_text(encoding="utf-8").split("\n\n")
    sources = retrieve(question, [" ".join(text.split()) for text in paragraphs if text.strip()])
    for text in answer(question, sources):
        print(text, end="", flush=True)
    print("\n\nSources:", *sources, sep="\n- ")
