"""How often a small model's JSON is finished and valid, and what enforcing a schema costs.

Needs the transformers extra. The schemas are seeded, and jsonschema judges the replies. For the
cost, the same prompts run with their schemas and then free, for exactly as many tokens.
"""

import json
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
import jsonschema

from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import number, table
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.stack import Stack

CALLERS = 16
MAX_TOKENS = 256

Json = dict[str, Any]

_THINGS = ("book", "city", "film", "person", "product", "recipe", "ship", "song", "team", "trip")
_FIELDS: dict[str, Json] = {
    "name": {"type": "string"},
    "country": {"type": "string"},
    "title": {"type": "string", "minLength": 2, "maxLength": 24},
    "note": {"anyOf": [{"type": "string", "maxLength": 40}, {"type": "null"}]},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "date": {"type": "string", "format": "date"},
    "count": {"type": "integer"},
    "year": {"type": "integer", "minimum": 1900, "maximum": 2030},
    "minutes": {"type": "integer", "minimum": 5, "multipleOf": 5},
    "price": {"type": "number", "exclusiveMinimum": 0},
    "rating": {"type": ["number", "null"], "minimum": 0, "maximum": 5},
    "active": {"type": "boolean"},
    "size": {"enum": ["small", "medium", "large"]},
    "version": {"const": 2},
    "tags": {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 3},
    "colors": {"type": "array", "items": {"enum": ["red", "green", "blue"]}},
    "point": {"type": "array", "prefixItems": [{"type": "integer"}] * 2, "items": False},
}


def seeded_schema(seed: int) -> Json:
    """An object of one to four fields. Some are optional, nested, or given by reference."""
    chance = random.Random(seed)

    def record(most: int) -> Json:
        names = chance.sample(sorted(_FIELDS), chance.randint(1, most))
        return {
            "type": "object",
            "properties": {name: _FIELDS[name] for name in names},
            "required": [name for at, name in enumerate(names) if not at or chance.random() < 0.8],
            "additionalProperties": False,
        }

    schema: Json = record(3) | {"title": chance.choice(_THINGS)}
    if chance.random() < 0.3:
        part = {"$ref": "#/$defs/part"}
        several = {"type": "array", "items": part, "maxItems": 2}
        schema["properties"]["details"] = chance.choice([part, several])
        schema["required"].append("details")
        schema["$defs"] = {"part": record(2)}
    return schema


def _serve(stack: Stack, asked: Sequence[tuple[Json, Json]]) -> tuple[list[Json], float]:
    """Ask for each schema's thing with its parameters. Return the outputs, and tokens a second."""

    def call(schema: Json, parameters: Json) -> Json:
        messages = [["system", "Answer in JSON."], ["user", f"Describe a {schema['title']}."]]
        body = {"items": [{"inputs": {"messages": messages}}], "parameters": parameters}
        reply = stack.http.post("/api/v1/models/model/predict", json=body, timeout=600)
        if reply.status_code != 200 or reply.json()["errors"]:
            raise BenchmarkFailed(f"{json.dumps(schema)} got {reply.text[:300]}")
        return dict(reply.json()["results"][0]["outputs"])

    started = time.monotonic()
    with ThreadPoolExecutor(CALLERS) as callers:
        outputs = list(callers.map(call, *zip(*asked, strict=True)))
    return outputs, sum(o["generated_tokens"] for o in outputs) / (time.monotonic() - started)


def _valid(schema: Json, text: str) -> bool:
    judge = jsonschema.Draft202012Validator
    try:
        return bool(judge(schema, format_checker=judge.FORMAT_CHECKER).is_valid(json.loads(text)))
    except ValueError:
        return False


@benchmark("schemas")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--schemas", "count", type=click.IntRange(CALLERS), default=200)
@click.option("--timed", type=click.IntRange(1), default=32, help="Requests that are timed.")
@click.option("--temperature", default=1.0, help="1 is the default of OpenAI's routes.")
def command(model: str, count: int, timed: int, temperature: float) -> Report:
    """Generate JSON under seeded schemas."""
    schemas = [seeded_schema(seed) for seed in range(count)]
    samplings: list[Json] = [{"temperature": temperature, "seed": seed} for seed in range(count)]
    asked = [
        (schema, sampling | {"json_schema": schema, "max_new_tokens": MAX_TOKENS})
        for schema, sampling in zip(schemas, samplings, strict=True)
    ]
    with stacks.scratch() as folder, stacks.up(folder) as stack:
        stack.register("model", f"hf:{model}")
        outputs, _ = _serve(stack, asked)
        finished = [at for at in range(count) if outputs[at]["finish_reason"] != "length"]
        invalid = sum(not _valid(schemas[at], outputs[at]["text"]) for at in finished)
        progress(f"{len(finished)} of {count} finished, of which {invalid} are invalid")
        held, free = [], []
        for at in finished[:timed]:
            as_many = {"max_new_tokens": outputs[at]["generated_tokens"], "ignore_eos": True}
            held.append(asked[at])
            free.append((schemas[at], samplings[at] | as_many))
        # In this order, a machine that slows or speeds up favours neither.
        rates = [_serve(stack, each)[1] for each in (held, free, free, held)]
    with_schema, without = (rates[0] + rates[3]) / 2, (rates[1] + rates[2]) / 2
    rows = [("each under its own schema", number(with_schema)), ("free", number(without))]
    return Report(
        [table((f"{model}, {CALLERS} callers", "tokens/s"), rows)],
        [
            Target(f"replies that finish, of {count}", len(finished), "at least", 0.95 * count),
            Target("finished replies that are invalid", invalid, "at most", 0),
            Target("tokens/s under a schema ÷ free", with_schema / without, "at least", 0.85),
        ],
    )


if __name__ == "__main__":
    command()
