"""Attention that repeats its bits, and never builds a mask of length × length."""

from isoshard.attention.api import attention, attention_mask
from isoshard.attention.mask import Mask

__all__ = ["Mask", "attention", "attention_mask"]
