"""Weights and training state in and out. docs/checkpoints.md has the manual and the format."""

from isoshard.checkpoint.channel import WeightChannel
from isoshard.checkpoint.errors import CheckpointError
from isoshard.checkpoint.exporting import export
from isoshard.checkpoint.full import full_state_dict, load_full_state_dict
from isoshard.checkpoint.loading import load
from isoshard.checkpoint.saving import save
from isoshard.checkpoint.streaming import stream_weights
from isoshard.checkpoint.values import PerRank

__all__ = [
    "CheckpointError",
    "PerRank",
    "WeightChannel",
    "export",
    "full_state_dict",
    "load",
    "load_full_state_dict",
    "save",
    "stream_weights",
]
