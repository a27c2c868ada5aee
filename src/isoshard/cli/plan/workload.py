"""The model on `meta`, one micro-batch for it, and its loss."""

import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import isoshard
from isoshard.cli.errors import InputError, blaming_input, optional
from isoshard.cli.plan.job import JobSpec
from isoshard.parallel import linear_loss
from isoshard.train import models
from isoshard.train.forward import Forward
from isoshard.train.recipe import Packing, Recipe
from isoshard.train.shapes import SHAPES

_CAUSAL, _VISION_LANGUAGE, _VISION = "CausalLM", "ImageTextToText", "ImageClassification"
# The first of transformers' `AutoModelFor...` classes that has the model is used.
_TASKS = {
    _CAUSAL: "CAUSAL_LM",
    _VISION_LANGUAGE: "IMAGE_TEXT_TO_TEXT",
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
    _VISION: "IMAGE_CLASSIFICATION",
}
_DEFAULT_LENGTH = 4096


def default_length(name: str) -> int:
    most = None if name in SHAPES else models.positions(_config_of(name))
    return min(most or _DEFAULT_LENGTH, _DEFAULT_LENGTH)


class Workload:
    """Language models run as in `isoshard train`, and the others with their own loss."""

    def __init__(self, job: JobSpec) -> None:
        self.job = job
        self._config = None if job.built_in else _config_of(job.model)
        self._task = _task_of(job, self._config)
        models.check_length(job.model, job.length, "--length")
        # Whether `isoshard train` takes the job.
        self.is_trainable = self._task == _CAUSAL and not (job.lora and job.built_in)
        self.inputs = self._inputs()

    def is_part(self, model: Any) -> bool:
        """Whether `build` made only the language model of a vision-language model."""
        return (
            self._task == _CAUSAL
            and bool(self._config)
            and (type(model.config) is not type(self._config))
        )

    def build(self) -> nn.Module:
        job = self.job
        with torch.device("meta"):
            if job.built_in:
                model: Any = models.build(job.model)
            else:
                auto = getattr(models.transformers(job.model), f"AutoModelFor{self._task}")
                model = auto.from_config(self._config, dtype=torch.float32)
                if self._task == _CAUSAL:
                    with warnings.catch_warnings(action="ignore"):
                        isoshard.integrations.transformers.adopt(model)
            if job.checkpoint_activations:
                models.checkpoint_activations(model)
            if job.lora and job.built_in:  # peft leaves out the heads only of transformers' models
                models.with_lora(model.requires_grad_(False).layers, job.lora)
            elif job.lora:
                model = models.with_lora(model, job.lora)
        return model.train()

    def can_fuse_loss(self, model: Any) -> bool:
        """Whether the logits are the head's output, or may be a scaled or capped copy of it."""
        if self._task != _CAUSAL or type((forward := self._forward(model)).head) is not nn.Linear:
            return False
        outputs: list[Tensor] = []
        hook = forward.head.register_forward_hook(lambda *call: outputs.append(call[-1]))
        with torch.no_grad(), hook:
            logits, _ = forward.logits(self.inputs["inputs"][:1, :2], None, None)
        return [each.shape for each in outputs] == [logits.shape]

    def loss(self, model: Any, *, fused: bool) -> Tensor:
        if self._task != _CAUSAL:
            return model(**self.inputs).loss
        forward, targets = self._forward(model), self.inputs["inputs"]
        if not fused:
            logits, auxiliary = forward.logits(**self.inputs)
            return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten()) + auxiliary
        hidden, auxiliary = forward.hidden(**self.inputs)
        chunk = linear_loss.CHUNK_LOGITS
        if self.job.device != "cpu":  # fake tensors are on the host, which takes other chunks
            chunk = linear_loss.CHUNK_BYTES // self.job.itemsize * forward.head.out_features
        with mock.patch.object(linear_loss, "CHUNK_LOGITS", chunk):
            loss = isoshard.nn.linear_cross_entropy(hidden, forward.head, targets, reduction="sum")
        return loss + auxiliary

    def _forward(self, model: nn.Module) -> Forward:
        job = self.job
        forward = Forward(Recipe(data=[], out=Path(), model=job.model, packing=job.packing), model)
        forward.adds_losses = forward.wants_balancing  # to find others, `train` needs values
        return forward

    def _inputs(self) -> dict[str, Any]:
        job, rows = self.job, self.job.micro_batch_size
        dtype = getattr(torch, job.dtype)
        if self._task == _VISION:
            side = getattr(self._config, "image_size", None) or job.image_size
            pixels = torch.ones(rows, getattr(self._config, "num_channels", 3), side, side)
            return {"pixel_values": pixels.to(dtype), "labels": torch.zeros(rows, dtype=torch.long)}
        inputs: dict[str, Any] = {"input_ids": torch.ones(rows, job.length, dtype=torch.long)}
        if self._task == _CAUSAL:  # the arguments of `Forward`
            tokens, positions, keep = inputs["input_ids"], None, None
            if job.packing is not Packing.joined:  # two examples, for which a model makes a mask
                positions = (torch.arange(job.length) % -(-job.length // 2)).repeat(rows, 1)
                keep = tokens.bool()
            return {"inputs": tokens, "positions": positions, "keep": keep}
        if self._task == _VISION_LANGUAGE and job.images != 0:
            inputs = _with_images(job, dtype)
        if self._task != "MaskedLM":
            inputs["use_cache"] = False
        return inputs | {"labels": torch.ones_like(inputs["input_ids"])}


def _config_of(name: str) -> Any:
    config = models.read_config(name)
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantized, which isn't planned. Name its unquantized model.")
    return config


def _task_of(job: JobSpec, config: Any) -> str:
    tasks = [_CAUSAL] if config is None else _tasks(job.model, config)
    if job.images and _VISION_LANGUAGE not in tasks:
        raise InputError(f"{job.model} is not a vision-language model. Leave out --images.")
    return _VISION_LANGUAGE if job.images else tasks[0]


def _tasks(name: str, config: Any) -> list[str]:
    """Those of the class that the config names. BERT's and BART's have several classes."""
    library = models.transformers(name)
    classes: dict[str, set[str]] = {}
    for task, key in _TASKS.items():
        if found := getattr(library, f"MODEL_FOR_{key}_MAPPING").get(type(config), None):
            classes[task] = {each.__name__ for each in (found if type(found) is tuple else [found])}
    # A name that transformers lacks, such as an old spelling, says nothing.
    named = [each for each in config.architectures or () if hasattr(library, each)]
    if named:
        tasks = [task for task in classes if classes[task].intersection(named)]
        if _VISION_LANGUAGE in tasks:  # `train` takes the language model of some
            tasks = list(classes)
    else:
        is_encoder = "MaskedLM" in classes and not getattr(config, "is_decoder", False)
        is_causal = not (is_encoder or config.is_encoder_decoder)
        tasks = [task for task in classes if task != _CAUSAL or is_causal]
    if tasks:
        return tasks
    problem = (
        f"{name} is a {named[0] if named else f'{config.model_type} model'}. plan knows the inputs "
        "and loss only of language models, vision-language models and image classifiers."
    )
    if others := " or ".join(sorted(set().union(*classes.values()))):
        problem += f' To plan a {others} instead, put it in the config\'s "architectures".'
    raise InputError(problem)


def _with_images(job: JobSpec, dtype: torch.dtype) -> dict[str, Any]:
    """What the model's own processor makes of some images, padded to the length."""
    image = optional("PIL.Image", "A vision-language model").new(
        "RGB", (job.image_size,) * 2, "red"
    )
    count, rows = job.images or 1, job.micro_batch_size
    what = f"process images for {job.model!r} (--images 0 plans for text alone)"
    with blaming_input(what, OSError, ValueError, ImportError, AttributeError, TypeError):
        auto = models.transformers(job.model).AutoProcessor
        processor = auto.from_pretrained(job.model, trust_remote_code=False)
        # Gemma's processor expands the token that opens an image, and the others' the image's own.
        token = getattr(processor, "boi_token", None) or processor.image_token
        inputs = processor(
            text=[str(token) * count] * rows,
            images=[[image] * count] * rows,
            padding="max_length",
            max_length=job.length,
            return_tensors="pt",
        )
    if (needed := inputs["input_ids"].shape[1]) > job.length:
        raise InputError(
            f"The images take {needed} tokens. Raise --length, or lower --images or --image-size."
        )
    return dict(inputs.to(dtype))
