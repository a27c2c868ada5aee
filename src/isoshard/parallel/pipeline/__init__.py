"""Pipeline parallelism: dividing a model into stages, and running one stage of its own `forward`.

`sharding/pipelining.py` has the loop that drives the stages.
"""

from isoshard.parallel.pipeline.convert import Pipeline, pipeline_of, pipeline_parallel
from isoshard.parallel.pipeline.line import Line, Message
from isoshard.parallel.pipeline.passes import Passes, loss_in

__all__ = ["Line", "Message", "Passes", "Pipeline", "loss_in", "pipeline_of", "pipeline_parallel"]
