"""Runs a BERT-like encoder on a batch's real tokens only, leaving out the padding.

On a CPU a padding token costs as much as a real one, and each extra call as much as dozens. Laying
the texts end to end, with attention kept within each, lets any lengths share one call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

# transformers has one table of these names for the whole process.
_ATTENTION = "batchline_end_to_end"
# Each adds positions before its layers, so that tokens meet only in attention. The value is the
# attribute that holds those layers.
ENCODERS = {
    "bert": "encoder",
    "distilbert": "transformer",
    "electra": "encoder",
    "roberta": "encoder",
    "xlm-roberta": "encoder",
}


def first_tokens_only(module: Any, pick: Callable[[Any], Any]) -> list[Any]:
    """Have a classifier's last layer go on, after its attention, with only each text's first token.

    The head reads no other token. `pick` takes those from the hidden states. Return the hook, or
    none for a model of another kind.
    """
    config = module.config
    classifies = type(module).__name__.endswith("ForSequenceClassification")
    like_bert = ENCODERS.get(config.model_type) == "encoder" and not config.is_decoder
    if not (classifies and like_bert) or config.chunk_size_feed_forward:
        return []
    step = module.base_model.encoder.layer[-1].attention.output
    return [step.register_forward_pre_hook(lambda _, given: tuple(map(pick, given)))]


class EncoderPacking:
    """Hooks into `module` so that its layers skip padding, which comes out as zeros.

    Set `mask` before each call.
    """

    def __init__(self, module: Any) -> None:
        self.mask: Any = None
        self._module = module
        self._usual = module.config._attn_implementation
        self._install()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Let the module run as transformers made it, for the length of the block."""
        for hook in self._hooks:
            hook.remove()
        self._module.set_attn_implementation(self._usual)
        try:
            yield
        finally:
            self._install()

    def _install(self) -> None:
        module = self._module
        module.set_attn_implementation(_ATTENTION)
        layers = getattr(module.base_model, ENCODERS[module.config.model_type])
        self._first_only = first_tokens_only(module, self._first_tokens)
        self._hooks = (
            *self._first_only,
            layers.register_forward_pre_hook(self._pack, with_kwargs=True),
            layers.register_forward_hook(self._unpack),
        )

    def _pack(self, _: Any, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, Any]:
        hidden = given[0] if given else named.pop("hidden_states")
        # The layers hand their mask to `_attend` unread, so it can carry the lengths.
        return (hidden[self.mask][None],), named | {"attention_mask": self.mask.sum(1).tolist()}

    def _first_tokens(self, packed: Any) -> Any:
        lengths = self.mask.sum(1)
        return packed[:, lengths.cumsum(0) - lengths]

    def _unpack(self, _: Any, given: Any, output: Any) -> None:
        packed = output.last_hidden_state[0]
        if self._first_only:
            output.last_hidden_state = packed[:, None]
            return
        output.last_hidden_state = packed.new_zeros(*self.mask.shape, packed.shape[-1])
        output.last_hidden_state[self.mask] = packed


def _attend(
    _: Any, query: Any, key: Any, value: Any, lengths: list[int], scaling: float, **unused: Any
) -> tuple[Any, None]:
    """Attend within each text. Take [1, heads, tokens, width]; return [1, tokens, heads, width]."""
    texts = zip(*(part.split(lengths, 2) for part in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([attend(*text, scale=scaling).transpose(1, 2) for text in texts], 1), None


transformers.AttentionInterface.register(_ATTENTION, _attend)
