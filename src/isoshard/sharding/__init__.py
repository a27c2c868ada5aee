"""The data-parallel engine. docs/architecture.md has the map."""

from isoshard.sharding.access import (
    as_parameter,
    by_placement,
    complete_gradients,
    from_local_values,
    gradient_of,
    is_foreign,
    is_sharded,
    is_spread,
    local_values,
    open_block,
    origin_of,
    placement_of,
    representatives,
)
from isoshard.sharding.api import shard
from isoshard.sharding.core.settings import Precision, Settings
from isoshard.sharding.fingerprint import fingerprint
from isoshard.sharding.loop import collect, loose, microbatches, no_sync, summing, uneven
from isoshard.sharding.meeting import caught_up, meet, together
from isoshard.sharding.module.editing import gathered
from isoshard.sharding.module.entry import end_method_pass
from isoshard.sharding.module.initializing import default_initializer, fill, materialize
from isoshard.sharding.module.methods import call_unsharded, unsharded_attributes
from isoshard.sharding.module.packed import refuse_packed, stored_parts
from isoshard.sharding.module.parameter import before_write
from isoshard.sharding.module.rebuild import allocate, park
from isoshard.sharding.module.whole import whole_of, wholes_of
from isoshard.sharding.pipelining import forward_backward
from isoshard.sharding.torch_api import (
    fully_shard,
    precision_of,
    register_fsdp_forward_method,
    replicate,
)

__all__ = [
    "Precision",
    "collect",
    "forward_backward",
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
# Not public: all that the other packages may use of the engine.
__all__ += [
    "Settings",
    "allocate",
    "as_parameter",
    "before_write",
    "by_placement",
    "call_unsharded",
    "caught_up",
    "complete_gradients",
    "default_initializer",
    "end_method_pass",
    "fill",
    "fingerprint",
    "from_local_values",
    "gradient_of",
    "is_foreign",
    "is_sharded",
    "is_spread",
    "local_values",
    "loose",
    "meet",
    "open_block",
    "origin_of",
    "park",
    "placement_of",
    "precision_of",
    "refuse_packed",
    "representatives",
    "stored_parts",
    "summing",
    "together",
    "unsharded_attributes",
    "whole_of",
    "wholes_of",
]
