"""Embed passages.txt with the model `embed`, and save the index among retrieve's files.

Usage: python index.py URL KEY
"""

import sys
from pathlib import Path

import httpx
import numpy as np

url, key = sys.argv[1:]
here = Path(__file__).parent
texts = (here / "passages.txt").read_text().splitlines()
reply = httpx.post(
    f"{url}/api/v1/models/embed/predict",
    headers={"Authorization": f"Bearer {key}"},
    json={"items": [{"inputs": {"text": text}} for text in texts]},
    timeout=60,
).raise_for_status()
vectors = [result["outputs"]["embedding"] for result in reply.json()["results"]]
np.savez(here / "retrieve" / "index.npz", texts=texts, vectors=np.float32(vectors))
