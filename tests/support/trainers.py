"""Tiny runs of transformers' Trainer, on isoshard, on torch's FSDP2 and on plain PyTorch."""

import contextlib
import gc
import os
from unittest import mock

import torch
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, GradientState
from huggingface_hub import constants
from safetensors.torch import load_file

import isoshard

VOCABULARY = 24


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, initializer_range=0.2, **sizes | tokens | changes
    )
    return transformers.LlamaForCausalLM(config)


def mixtral():
    config = llama(intermediate_size=32).config.to_dict()
    config |= {"num_local_experts": 3, "num_key_value_heads": 2}
    del config["model_type"]
    config = transformers.MixtralConfig(**config, experts_implementation="eager")
    return transformers.MixtralForCausalLM(config)


def examples(count):
    """Rows with different numbers of counted tokens."""
    rows = torch.randint(2, VOCABULARY, (count, 7), generator=torch.Generator().manual_seed(1))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(7) < index % 4, -100)}
        for index, row in enumerate(rows)
    ]


def options(folder, device, **changes):
    """SGD, since Adam would hide a wrong scale. The norm is above the limit in every step."""
    return {
        "output_dir": folder,
        "use_cpu": device.type == "cpu",
        "bf16": False,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0.05,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **changes,
    }


@contextlib.contextmanager
def isolated():
    """accelerate keeps its state in class attributes and in the environment."""
    # TRL's trainers would report their use to the Hub.
    offline = mock.patch.multiple(constants, HF_HUB_OFFLINE=True, HF_HUB_DISABLE_TELEMETRY=True)
    with mock.patch.dict(os.environ), offline:
        gc.freeze()  # Trainer collects garbage, which would take most of a run's time.
        try:
            yield
        finally:
            gc.unfreeze()
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def forget_launcher():
    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
        os.environ.pop(name, None)


@contextlib.contextmanager
def alone():
    """Each rank is a plain, lone process."""
    with isolated(), mock.patch("torch.distributed.is_initialized", lambda: False):
        forget_launcher()
        yield


@contextlib.contextmanager
def on_isoshard(**settings):
    with isolated(), isoshard.integrations.accelerate.enable(**settings):
        yield


@contextlib.contextmanager
def on_fsdp2():
    """accelerate would drop its FSDP plugin on CPU ranks."""
    original = AcceleratorState.__init__

    def init(state, *args, **kwargs):
        original(state, *args, **kwargs)
        if plugin := kwargs.get("fsdp_plugin"):
            state.fsdp_plugin = plugin
            if state.mixed_precision != "no":
                plugin.set_mixed_precision(state.mixed_precision)
        state.distributed_type = DistributedType.FSDP

    with isolated(), mock.patch.object(AcceleratorState, "__init__", init):
        yield


def outcome(trainer, keys=("loss", "grad_norm", "eval_loss")):
    """What was logged, and the weights as the trainer saves them."""
    trainer.save_model()
    torch.distributed.barrier()
    folder = trainer.args.output_dir
    (name,) = (name for name in os.listdir(folder) if name.endswith(".safetensors"))
    weights = load_file(os.path.join(folder, name))
    torch.distributed.barrier()
    history = trainer.state.log_history
    return {key: [entry[key] for entry in history if key in entry] for key in keys}, weights


def assert_close(ours, theirs, tolerance=1e-5):
    assert all(ours[0].values())
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def engine_of(model):
    """Who shards it: "isoshard", "torch" or None."""
    kinds = {type(param).__module__.split(".")[0] for param in model.parameters()}
    spread = all(isinstance(p, torch.distributed.tensor.DTensor) for p in model.parameters())
    return kinds.pop() if spread and len(kinds) == 1 else None
