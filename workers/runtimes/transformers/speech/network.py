"""Runs a Whisper model's layers on windows that are each at a token of their own.

transformers' decoder takes one position for a whole batch, so its layers are called from here.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from batchline.core.data.tensors import Array


class Network:
    """A Whisper model with a KV cache of `rows` rows, each for one window of a recording.

    The cache is allocated at once, so that the version's measured memory includes it.
    """

    def __init__(self, module: Any, rows: int) -> None:
        config = module.config
        self._module, self._decoder = module, module.model.decoder
        self._heads = heads = config.decoder_attention_heads

        def cache(length: int) -> Any:
            shape = (config.decoder_layers, 2, rows, heads, length, config.d_model // heads)
            return torch.zeros(shape, dtype=module.dtype, device=module.device)

        # The keys and values of each layer: for the audio, and for the tokens so far.
        self._audio = cache(config.max_source_positions)
        self._text = cache(config.max_target_positions)

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def encode(self, row: int, window: Any) -> None:
        """Run the encoder on a window of a spectrogram, and keep what it gives in `row`."""
        module = self._module
        states = module.model.encoder(window[None].to(module.device, module.dtype))[0]
        for layer, (keys, values) in zip(self._decoder.layers, self._audio, strict=True):
            keys[row] = self._split(layer.encoder_attn.k_proj(states))[0]
            values[row] = self._split(layer.encoder_attn.v_proj(states))[0]
        # A mask does not hide a NaN that the row's last window left.
        self._text[:, :, row] = 0

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def start(self, row: int, tokens: Sequence[int], after: Sequence[int]) -> Array:
        """Read a row's first tokens, and return the logits after each position in `after`."""
        return self._logits(self._forward([row], [tokens], [0])[0, list(after)])

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def step(self, rows: Sequence[int], tokens: Sequence[int], positions: Sequence[int]) -> Array:
        """Read one token in each of the `rows`, which ascend, and return each one's logits."""
        return self._logits(self._forward(rows, [[token] for token in tokens], positions)[:, 0])

    def _forward(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], starts: Sequence[int]
    ) -> Any:
        decoder, device, count = self._decoder, self._module.device, len(tokens[0])
        length = max(starts) + count
        positions = torch.tensor([range(at, at + count) for at in starts], device=device)
        places = torch.tensor(rows, device=device)[:, None], slice(None), positions
        mask = (torch.arange(length, device=device) <= positions[..., None])[:, None]
        runs = _runs(rows)
        states = decoder.embed_tokens(torch.tensor(tokens, device=device))
        states = states + decoder.embed_positions.weight[positions]
        for layer, text, audio in zip(decoder.layers, self._text, self._audio, strict=True):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(states)
            text[0][places] = own.k_proj(normed).unflatten(-1, (self._heads, -1))
            text[1][places] = own.v_proj(normed).unflatten(-1, (self._heads, -1))
            states = states + self._attend(own, normed, text[..., :length, :], runs, mask)
            normed = layer.encoder_attn_layer_norm(states)
            states = states + self._attend(layer.encoder_attn, normed, audio, runs, None)
            states = states + layer.fc2(
                layer.activation_fn(layer.fc1(layer.final_layer_norm(states)))
            )
        return decoder.layer_norm(states)

    def _attend(
        self, attention: Any, states: Any, cache: Any, runs: list[tuple[slice, slice]], mask: Any
    ) -> Any:
        queries = self._split(attention.q_proj(states))
        parts = [
            scaled_dot_product_attention(
                queries[batch],
                cache[0, rows],
                cache[1, rows],
                None if mask is None else mask[batch],
            )
            for batch, rows in runs
        ]
        return attention.out_proj(torch.cat(parts).transpose(1, 2).flatten(2))

    def _split(self, states: Any) -> Any:
        return states.unflatten(-1, (self._heads, -1)).transpose(1, 2)

    def _logits(self, states: Any) -> Array:
        logits: Array = self._module.proj_out(states).float().cpu().numpy()
        return logits


def _runs(rows: Sequence[int]) -> list[tuple[slice, slice]]:
    """Return each run of adjacent rows, as a slice of the batch and a slice of the cache.

    A slice of the cache is read in place, where a list of rows would be copied.
    """
    runs = []
    for offset, run in groupby(range(len(rows)), lambda at: rows[at] - at):
        batch = list(run)
        first, end = batch[0], batch[-1] + 1
        runs.append((slice(first, end), slice(first + offset, end + offset)))
    return runs
