"""Hugging Face models that generate text: causal ones roll, and the rest run ordinary batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace

from batchline.core.errors import InvalidConfig
from batchline.core.generation import generating_signature
from batchline.core.runtime_options import TransformersOptions
from batchline.translators.files import read_json
from workers.rolling.generator import Generation
from workers.rolling.runtime import Generating, Rolling
from workers.rolling.tokens import Decoding, read_prompt
from workers.runtimes.causal import RULES, CannotRoll, CausalGenerator
from workers.runtimes.transformers_text import Text

# What is read from generation_config.json. Its other keys choose among ways to decode, some of
# which download and run code.
_READ = ("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id", *RULES)


def make_generating(module: Any, folder: Path, options: TransformersOptions) -> Generating:
    """`module` is loaded and placed."""
    saved = module.generation_config.to_dict()
    if (file := folder / "generation_config.json").is_file():
        saved |= read_json(file, dict[str, Any])
    module.generation_config = transformers.GenerationConfig(**{k: saved.get(k) for k in _READ})
    text = Text(folder, module)
    if not text.encode("a"):
        raise InvalidConfig("found no tokenizer; tokenizer.save_pretrained(folder) writes one")
    generating: Generating
    if module.config.is_encoder_decoder:
        generating = Batched(module, text)
    else:
        try:
            generating = Rolling(CausalGenerator(module, text, options))
        except CannotRoll as reason:
            generating = Batched(module, text)
            generating.notes = (f"It generates in ordinary batches, since {reason}.",)
    penalty = float(saved.get("repetition_penalty") or 1)
    parameters = [
        replace(spec, default=penalty) if spec.name == "repetition_penalty" else spec
        for spec in generating.signature.parameters
    ]
    generating.signature = replace(generating.signature, parameters=tuple(parameters))
    return generating


class Batched(Generating):
    """`generate` runs the model, while each row's tokens are chosen as in a rolling batch."""

    def __init__(self, module: Any, text: Text) -> None:
        self.signature = generating_signature(text.chats)
        self._module = module
        self._text = text
        self._continues = not module.config.is_encoder_decoder
        self._pad = module.generation_config.pad_token_id or 0
        # A decoder's first token counts as seen, for the repetition penalty.
        start = module.generation_config.decoder_start_token_id
        self._start = [start] if isinstance(start, int) else []

    def generate(self, generations: Sequence[Generation]) -> None:
        limit = self._text.context - self._continues
        prompts = [read_prompt(generation, self._text, limit) for generation in generations]
        longest = max(map(len, prompts))
        wanted = longest + generations[0].sampling.max_new_tokens
        if self._continues and len(prompts) > 1 and wanted > self._text.context:
            # Each stops where its own context is full, which is not where the batch's is.
            for generation in generations:
                self.generate([generation])
            return
        room = self._text.context - (longest if self._continues else 1)
        rows = [
            (g, Decoding(g, self._text, list(prompt if self._continues else self._start), room))
            for g, prompt in zip(generations, prompts, strict=True)
        ]

        def choose(_: Any, scores: Any) -> Any:
            forced = torch.full_like(scores, -torch.inf)
            for at, logits in enumerate(scores.float().cpu().numpy()):
                generation, decoding = rows[at]
                if not generation.ended:
                    decoding.extend(logits)
                forced[at, self._pad if generation.ended else decoding.tokens[-1]] = 0
            return forced

        def ended(tokens: Any, *_: Any, **__: Any) -> Any:
            return tokens.new_tensor([g.ended for g in generations], dtype=torch.bool)

        sampling = generations[0].sampling
        with torch.inference_mode():
            self._module.generate(
                input_ids=self._padded(prompts, self._pad),
                attention_mask=self._padded([[1] * len(prompt) for prompt in prompts], 0),
                max_new_tokens=min(sampling.max_new_tokens, room),
                repetition_penalty=1.0,
                pad_token_id=self._pad,
                use_cache=True,
                logits_processor=transformers.LogitsProcessorList([choose]),
                stopping_criteria=transformers.StoppingCriteriaList([ended]),
                **({"eos_token_id": None} if sampling.ignore_eos else {}),
            )

    def _padded(self, rows: Sequence[list[int]], value: int) -> Any:
        side = "left" if self._continues else "right"
        tensors = [torch.tensor(row, device=self._module.device) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side)
