import numpy as np

import batchline


class Choose(batchline.Runtime):
    def predict(self, inputs):
        texts, scores = (
            np.stack([inputs[f"{name}_{rank}"] for rank in (1, 2, 3)]) for name in ("text", "score")
        )
        best = scores.argmax(axis=0), np.arange(scores.shape[1])
        return {"answer": texts[best], "score": scores[best]}
