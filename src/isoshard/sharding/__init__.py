"""The data-parallel engine. docs/architecture.md has the map."""

from isoshard.sharding.api import shard
from isoshard.sharding.blocks import collect, microbatches, no_sync, uneven
from isoshard.sharding.editing import gathered, materialize
from isoshard.sharding.settings import Precision
from isoshard.sharding.torch_api import fully_shard, register_fsdp_forward_method, replicate

__all__ = [
    "Precision",
    "collect",
    "fully_shard",
    "gathered",
    "materialize",
    "microbatches",
    "no_sync",
    "register_fsdp_forward_method",
    "replicate",
    "shard",
    "uneven",
]
