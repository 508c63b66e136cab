"""Chooses the weight files of a Hugging Face folder, for both the importer and the runtime."""

from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

import msgspec

from batchline.core.errors import InvalidConfig

INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"


class ShardIndex(msgspec.Struct):
    """The index of a sharded model, which names the file that holds each weight."""

    weight_map: dict[str, str]


def weight_files(names: Collection[str], listed: Callable[[], Collection[str]]) -> list[str]:
    """Return the safetensors files to load, among a folder's `names`.

    `listed` reads the shards' names from the folder's index, and is called only if there is one.
    """
    if "model.safetensors" in names:
        return ["model.safetensors"]
    if INDEX in names:
        shards = sorted(set(listed()))
        for shard in shards:
            if shard not in names or not shard.endswith(".safetensors"):
                raise InvalidConfig(f"it lists {shard!r:.200}, which is not beside it", INDEX)
        return shards
    found = sorted(name for name in names if name.endswith(".safetensors"))
    return [name for name in found if fnmatchcase(name, "model-*-of-*")] or found


def refuse_adapter(names: Collection[str]) -> None:
    """Raise InvalidConfig if a folder has a PEFT adapter, which its weights alone would ignore."""
    if ADAPTER in names:
        raise InvalidConfig(
            "a PEFT adapter is not applied here; merge it with "
            "model.merge_and_unload().save_pretrained(folder), and register that folder. "
            "If the weights already hold it, leave this file out",
            ADAPTER,
        )
