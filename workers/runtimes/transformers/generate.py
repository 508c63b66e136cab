"""Generates text with Hugging Face models, in a rolling batch where the model allows it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace

from batchline.core.config.runtime_options import TransformersOptions
from batchline.core.data.generation import generating_signature
from batchline.core.errors import InvalidConfig, InvalidInput
from workers.generation.generator import Generation, Sampling
from workers.generation.runtime import Generating, Rolling
from workers.generation.tokens import Decoding, read_prompt
from workers.runtimes.transformers.causal import CannotRoll, CausalGenerator
from workers.runtimes.transformers.decoding import FILE, RULES, SavedDecoding
from workers.runtimes.transformers.sampling import DeviceSampler
from workers.runtimes.transformers.text import ChatTokenizer

Rows = Sequence[tuple[Generation, Decoding]]


def make_generating(
    module: Any, folder: Path, saved: SavedDecoding, options: TransformersOptions
) -> Generating:
    """Return the runtime that generates with a loaded `module`, with its saved defaults."""
    module.generation_config = saved.for_generate()
    text = ChatTokenizer(folder, module, saved.stop_strings)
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
    specs = {spec.name: spec for spec in generating.signature.parameters}
    for name, value in saved.defaults(specs["max_new_tokens"].default).items():
        try:
            specs[name] = replace(specs[name], default=value)
        except ValueError as error:
            raise InvalidConfig(f"{name}: {error}", FILE) from None
    generating.signature = replace(generating.signature, parameters=tuple(specs.values()))
    return generating


class Batched(Generating):
    """Generates in ordinary batches, through transformers' `generate`.

    `generate` does a beam search itself, unless an item samples. Otherwise tokens are chosen by the
    same code as in a rolling batch.
    """

    def __init__(self, module: Any, text: ChatTokenizer) -> None:
        self.signature = generating_signature(text.chats)
        self._module = module
        self._text = text
        self._sampler = DeviceSampler(module.device)
        self.context = text.context
        self._continues = not module.config.is_encoder_decoder
        self._pad = module.generation_config.pad_token_id or 0
        # A decoder's first token counts as seen, for the repetition penalty.
        start = module.generation_config.decoder_start_token_id
        self._start = [start] if isinstance(start, int) else []
        rules = [rule for rule in RULES if getattr(module.generation_config, rule) is not None]
        self._searches = "num_beams" in rules
        # A rule that reads a prompt's tokens would take its padding for some of them.
        self._pads = not any(self._continues or rule.startswith("encoder_") for rule in rules)

    def generate(self, generations: Sequence[Generation]) -> None:
        limit = self.context - self._continues
        groups: dict[int, list[tuple[Generation, list[int]]]] = {}
        for generation in generations:
            if self._searches and not generation.sampling.temperature:
                _check_search(generation.sampling)
            prompt = read_prompt(generation, self._text, limit)
            # Each stops where its own context is full, which is not where a padded batch's is.
            fills = len(prompt) + generation.sampling.max_new_tokens > self.context
            pads = self._pads and not (self._continues and fills)
            groups.setdefault(0 if pads else len(prompt), []).append((generation, prompt))
        for group in groups.values():
            prompts = [prompt for _, prompt in group]
            capacity = self.context - (max(map(len, prompts)) if self._continues else 1)
            rows = [
                (
                    g,
                    Decoding(
                        g, self._text, list(prompt if self._continues else self._start), capacity
                    ),
                )
                for g, prompt in group
            ]
            searches = self._searches and not any(g.sampling.temperature for g, _ in group)
            with torch.inference_mode():
                (self._search if searches else self._sample)(rows, prompts, capacity)

    def _search(self, rows: Rows, prompts: Sequence[list[int]], capacity: int) -> None:
        sampling = rows[0][0].sampling
        made = self._call(
            prompts, sampling, capacity, repetition_penalty=sampling.repetition_penalty
        )
        for (generation, decoding), prompt, tokens in zip(rows, prompts, made, strict=True):
            start = len(prompt) if self._continues else 1
            chosen = dict(enumerate(tokens[start:].tolist()))
            logprobs = {}
            if sampling.logprobs:
                logits = self._sampler.rows(self._logits(prompt, tokens)[start - 1 : -1])
                logprobs = self._sampler.logprobs(dict.fromkeys(chosen, decoding), logits, chosen)
            for at, token in chosen.items():
                if not generation.ended:
                    decoding.add(token, logprobs.get(at))

    def _logits(self, prompt: list[int], tokens: Any) -> Any:
        """Compute the logits after each token of a sequence, as a beam search keeps none."""
        inputs = {"input_ids": tokens[None]}
        if not self._continues:
            inputs = {"input_ids": tokens.new_tensor([prompt]), "decoder_input_ids": tokens[None]}
        return self._module(**inputs).logits[0]

    def _sample(self, rows: Rows, prompts: Sequence[list[int]], capacity: int) -> None:
        def choose(_: Any, scores: Any) -> Any:
            if going := [at for at, (generation, _) in enumerate(rows) if not generation.ended]:
                self._sampler.extend([rows[at][1] for at in going], scores[going])
            tokens = [self._pad if g.ended else decoding.tokens[-1] for g, decoding in rows]
            forced = torch.full_like(scores, -torch.inf)
            forced[list(range(len(rows))), tokens] = 0
            return forced

        def ended(tokens: Any, *_: Any, **__: Any) -> Any:
            return tokens.new_tensor([g.ended for g, _ in rows], dtype=torch.bool)

        self._call(
            prompts,
            rows[0][0].sampling,
            capacity,
            num_beams=1,
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([ended]),
        )

    def _call(
        self, prompts: Sequence[list[int]], sampling: Sampling, capacity: int, **options: Any
    ) -> Any:
        return self._module.generate(
            input_ids=self._padded(prompts, self._pad),
            attention_mask=self._padded([[1] * len(prompt) for prompt in prompts], 0),
            max_new_tokens=min(sampling.max_new_tokens, capacity),
            pad_token_id=self._pad,
            use_cache=True,
            **options,
            **({"eos_token_id": None} if sampling.ignore_eos else {}),
        )

    def _padded(self, rows: Sequence[list[int]], value: int) -> Any:
        side = "left" if self._continues else "right"
        tensors = [torch.tensor(row, device=self._module.device) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side)


def _check_search(sampling: Sampling) -> None:
    """Raise InvalidInput if an item steers its tokens in a way that a beam search cannot follow."""
    steering = {
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": sampling.logit_bias,
        "json_schema": sampling.json_schema is not None,
        "tools": sampling.tools and sampling.tool_choice != "none",
    }
    if name := next((name for name, given in steering.items() if given), None):
        raise InvalidInput(
            "at temperature 0 this model does a beam search, which cannot follow it; set a "
            "temperature above 0, and top_k to 1 for the likeliest tokens",
            f"parameters.{name}",
        )
