"""The trainer behind `isoshard train`. Start at loop.py, which is meant to be copied.

Importing this package or its `recipe` does not import torch, so that `--help` is quick.
"""
