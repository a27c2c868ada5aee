"""The data-parallel engine. docs/architecture.md has the map."""

from isoshard.sharding.api import shard
from isoshard.sharding.blocks import collect, microbatches, no_sync, uneven
from isoshard.sharding.editing import gathered, materialize
from isoshard.sharding.settings import Precision

__all__ = [
    "Precision",
    "collect",
    "gathered",
    "materialize",
    "microbatches",
    "no_sync",
    "shard",
    "uneven",
]
