"""Making accelerate, transformers and Lightning use the check's ranks.

Without GPUs they would run the whole job on each rank, or refuse their GPU settings.
"""

import functools
import os
from typing import Any

import wrapt

from isoshard.parity.substitutes.calls import Tell, edit_arguments

_LIGHTNINGS = {
    "Trainer": ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"),
    "Fabric": ("lightning.fabric.fabric", "lightning_fabric.fabric"),
}


def distribute_frameworks(tell: Tell, device: str) -> None:
    """Each is changed when the script imports it."""

    def when_imported(module: str, cls: str, method: str, edit: Any) -> None:
        def hook(found: Any) -> None:
            edit_arguments(getattr(found, cls), method, functools.partial(edit, tell))

        wrapt.register_post_import_hook(hook, module)

    os.environ.setdefault("TORCHELASTIC_RUN_ID", "check")  # Lightning knows torchrun by this.
    for cls, modules in _LIGHTNINGS.items():
        for module in modules:
            when_imported(module, cls, "__init__", functools.partial(_lightning, device))
    if device == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"
        when_imported("accelerate.state", "PartialState", "__init__", _state)
        when_imported("accelerate.accelerator", "Accelerator", "__init__", _accelerator)
        when_imported("transformers.training_args", "TrainingArguments", "__post_init__", _trainer)


def _state(tell: Tell, given: dict[str, Any]) -> None:
    if not (given.get("cpu") or type(given["self"])._shared_state):
        tell("accelerate on CPU ranks")
    given["cpu"] = True


def _accelerator(tell: Tell, given: dict[str, Any]) -> None:
    tell("accelerate on CPU ranks")
    variables = "ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"
    asked = any(os.environ.get(name, "").lower() == "true" for name in variables)
    if asked or given.get("fsdp_plugin") or given.get("deepspeed_plugin"):
        tell("DDP for accelerate's FSDP or DeepSpeed plugin, unless isoshard is enabled")


def _trainer(tell: Tell, given: dict[str, Any]) -> None:
    arguments = given["self"]
    if not arguments.use_cpu:
        tell("use_cpu=True in TrainingArguments")
    arguments.use_cpu, arguments.tf32 = True, None
    if arguments.ddp_backend == "nccl":
        arguments.ddp_backend = "gloo"


def _lightning(device: str, tell: Tell, given: dict[str, Any]) -> None:
    ranks, size = (int(os.environ[name]) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"))
    wanted = {"accelerator": device, "devices": ranks, "num_nodes": size // ranks}
    if size > 1 and any(given.get(name, name == "num_nodes") != wanted[name] for name in wanted):
        tell(f"Lightning with accelerator={device!r} and a device for each rank")
    given.update(wanted)
