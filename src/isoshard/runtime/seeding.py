"""Seeding the random generators for a while."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from isoshard.runtime import internals
from isoshard.runtime.device import accelerator_in_use


def generator_states() -> tuple[object, ...]:
    """A value that changes when any generator that `seeded` seeds is drawn from."""
    modules = torch, accelerator_in_use() or torch
    _, key, *position = np.random.get_state()
    with internals.real_tensors():
        arrays = key, *(module.get_rng_state() for module in modules)
        data = [np.asarray(array).tobytes() for array in arrays]
    return random.getstate(), position, data


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's, Python's and NumPy's global generators, and restore them afterwards."""
    module = accelerator_in_use()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    device_state = None if module is None else module.get_rng_state()
    # Not torch.manual_seed, which also seeds the devices of other ranks and takes far longer.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if module is not None:
        module.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
        if module is not None:
            module.set_rng_state(device_state)
