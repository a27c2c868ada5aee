"""A pretend CUDA driver, with the real one's rules about first use and forks. It has no tensors."""

import os

import torch


class Driver:
    def __init__(self, count):
        self.count, self.index, self.started_in = count, 0, None
        self.allocated = [0] * count

    def start(self):
        self.started_in = self.started_in or os.getpid()
        if self.started_in != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

    def is_available(self):
        if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
            self.started_in = self.started_in or os.getpid()
        return True

    def current_device_index(self):
        self.start()
        torch.cuda.is_initialized = lambda: True
        return self.index

    def set_device_index(self, index):
        assert 0 <= index < self.count
        self.index = index
        self.current_device_index()


def install(count):
    """Give this process `count` devices, for the rest of its life."""
    driver = Driver(count)
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.device_count = lambda: count
    torch.cuda.memory_allocated = driver.allocated.__getitem__
    for name in ("is_available", "current_device_index", "set_device_index"):
        setattr(torch.accelerator, name, getattr(driver, name))
    return driver
