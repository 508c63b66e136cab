import numpy as np

import batchline

LEAST_SIMILARITY = 0.3


class Retrieve(batchline.Runtime):
    def load(self, path, device):
        with np.load(path / "index.npz") as index:
            self.texts, self.vectors = index["texts"].tolist(), index["vectors"]

    def predict(self, inputs):
        # The embeddings have length 1, so this is their cosine.
        similarities = inputs["embedding"] @ self.vectors.T
        nearest = np.argsort(-similarities, axis=1)[:, :3]
        return {
            f"text_{rank}": [
                self.texts[at] if row[at] >= LEAST_SIMILARITY else None
                for row, at in zip(similarities, column, strict=True)
            ]
            for rank, column in enumerate(nearest.T, 1)
        }
