"""Optimizers and clipping that give the one-process update."""
