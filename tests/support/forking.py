"""Forking a rank that goes on to use torch."""

import os

import torch


def fork():
    if not (child := os.fork()):
        # torch rebuilds its thread pool on first use after a fork, and aborts if threads race to.
        torch.set_num_threads(1)
    return child
