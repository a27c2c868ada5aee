"""Seeding the random generators for a while."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from isoshard.runtime import internals
from isoshard.runtime.device import accelerator_in_use


def generator_states() -> tuple[Any, ...]:
    """A value that changes when any generator that `seeded` seeds is drawn from."""
    name, key, *position = np.random.get_state()
    with internals.real_tensors():
        data = [np.asarray(module.get_rng_state()).tobytes() for module in _torch_generators()]
    return random.getstate(), (name, np.asarray(key).tobytes(), position), data


def restore_generators(states: tuple[Any, ...]) -> None:
    """Adopt the result of `generator_states`, which may be another rank's."""
    python, (name, key, (at, has_normal, normal)), data = states
    random.setstate(python)
    np.random.set_state((name, np.frombuffer(key, np.uint32), at, has_normal, normal))
    with internals.real_tensors():
        for module, state in zip(_torch_generators(), data, strict=False):
            module.set_rng_state(torch.from_numpy(np.frombuffer(state, np.uint8).copy()))


def _torch_generators() -> list[Any]:
    return list(filter(None, (torch, accelerator_in_use())))


def seed_generators(seed: int) -> None:
    """Seed torch's, Python's and NumPy's global generators."""
    # Not torch.manual_seed, which also seeds the devices of other ranks and takes far longer.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if (module := accelerator_in_use()) is not None:
        module.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and restore them afterwards."""
    module = accelerator_in_use()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    device_state = None if module is None else module.get_rng_state()
    seed_generators(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
        if module is not None:
            module.set_rng_state(device_state)
