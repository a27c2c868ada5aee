"""Weights and training state in and out."""

from isoshard.checkpoint.full import full_state_dict

__all__ = ["full_state_dict"]
