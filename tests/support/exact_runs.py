"""Runs that draw random numbers and end on a short batch. A step has six micro-batches."""

import os

import accelerate
import peft
import torch
import torch.distributed as dist
import transformers
import trl
from support import post_training
from support.trainers import VOCABULARY, examples, llama, mixtral, options
from torch.utils.data import DataLoader, IterableDataset

import isoshard

ROWS = 15  # a whole step, and then a batch and a half


def arguments(folder, device, **changes):
    common = {"gradient_accumulation_steps": 6 // dist.get_world_size(), "max_steps": 3}
    return options(folder, device, **common | {"optim": "adamw_torch_fused"} | changes)


def trained(model, rows, folder, device, resume=None, **changes):
    config = transformers.TrainingArguments(**arguments(folder, device, **changes))
    return finished(transformers.Trainer(model, config, None, rows), resume)


def finished(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    gathered = trainer.accelerator.gather(torch.ones(1, device=trainer.args.device))
    assert len(gathered) == dist.get_world_size(), "the last step's fillers are forgotten"
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    logs = {key: [entry[key] for entry in steps] for key in ("loss", "grad_norm")}
    return logs, isoshard.full_state_dict(trainer.model)


def language_model(folder, device, resume=None):
    model = llama(tie_word_embeddings=True, attention_dropout=0.2)
    saving = {"save_strategy": "steps", "save_steps": 3, "max_steps": 4}
    return trained(model, examples(ROWS), folder, device, resume, **saving)


def grouped_by_length(folder, device):
    rows = [{k: v[: 4 + i % 4] for k, v in row.items()} for i, row in enumerate(examples(100))]
    more = {"train_sampling_strategy": "group_by_length", "gradient_checkpointing": True}
    more |= {"neftune_noise_alpha": 5.0, "label_smoothing_factor": 0.1, "max_steps": 2}
    config = transformers.TrainingArguments(**arguments(folder, device, **more))
    collator = transformers.DataCollatorForSeq2Seq(post_training.tokenizer())
    rows = [{name: value.tolist() for name, value in row.items()} for row in rows]
    return finished(transformers.Trainer(llama(attention_dropout=0.2), config, collator, rows))


class Stream(IterableDataset):
    def __iter__(self):
        rows = examples(ROWS)
        return (rows[index] for index in torch.randperm(ROWS))


def stream(folder, device):
    return trained(llama(attention_dropout=0.2), Stream(), folder, device)


def whisper(folder, device):
    """Its masks of the spectrogram come from NumPy."""
    torch.manual_seed(0)
    sizes = {"d_model": 8, "num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 8}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    noise = {"dropout": 0.1, "apply_spec_augment": True, "mask_time_length": 2}
    config = transformers.WhisperConfig(vocab_size=VOCABULARY, **sizes, **tokens, **noise)
    model = transformers.WhisperForConditionalGeneration(config)
    rows = [{"input_features": torch.randn(4, 12), "labels": r["labels"]} for r in examples(ROWS)]
    return trained(model, rows, folder, device)


def vision_language_model(folder, device):
    text = llama(attention_dropout=0.2).config
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(
        num_hidden_layers=2, image_size=4, patch_size=4, attention_dropout=0.2, **sizes
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1)
    model, rows = transformers.LlavaForConditionalGeneration(config), examples(ROWS)
    for row in rows:
        row["input_ids"][0], row["pixel_values"] = 1, torch.randn(3, 4, 4)
    return trained(model, rows, folder, device)


def flipped(images):
    return torch.stack([image.flip(-1) if torch.rand(()) < 0.5 else image for image in images])


def small_unet():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [4], "layers_per_block": 1, "norm_num_groups": 2}
    return diffusers.UNet2DModel(4, 1, 1, dropout=0.1, add_attention=False, **blocks, **sizes)


def diffusion(folder, device, resume=None, workers=0):
    """As in diffusers' examples. It saves in the second epoch."""
    import diffusers

    accelerator = accelerate.Accelerator(gradient_accumulation_steps=6 // dist.get_world_size())
    accelerate.utils.set_seed(0)
    unet = small_unet()
    images, scheduler = list(torch.randn(ROWS, 1, 4, 4)), diffusers.DDPMScheduler()
    loader = DataLoader(images, 2, shuffle=True, collate_fn=flipped, num_workers=workers)
    optimizer = torch.optim.SGD(unet.parameters(), 0.1)
    unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)
    norms, seen = [], 0
    if resume:
        accelerator.load_state(resume)
    for epoch in range(1 if resume else 0, 3):
        skips = resume and epoch == 1
        steps = accelerator.gradient_accumulation_steps
        for batch in accelerator.skip_first_batches(loader, steps) if skips else loader:
            with accelerator.accumulate(unet):
                noise, times = torch.randn_like(batch), torch.randint(1000, [len(batch)])
                noisy = scheduler.add_noise(batch, noise, times)
                accelerator.backward((unet(noisy, times.to(device)).sample - noise).square().mean())
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(unet.parameters(), 0.1).item())
                optimizer.step()
                optimizer.zero_grad()
            seen += len(accelerator.gather(batch))
            if len(norms) == 3 and accelerator.sync_gradients and not resume:
                accelerator.save_state(os.path.join(folder, "checkpoint-3"))
    assert seen == (ROWS + 3 if resume else 3 * ROWS)
    return {"grad_norm": norms[-3:]}, isoshard.full_state_dict(unet)


def sft(folder, device):
    """With the routers' auxiliary loss."""
    common = arguments(folder, device, router_aux_loss_coef=0.1)
    tokenizer = post_training.tokenizer()
    return finished(post_training.sft(mixtral(), common, ROWS, processing_class=tokenizer))


def adapted_experts(folder, device):
    config = peft.LoraConfig(
        r=3,
        lora_alpha=5,
        target_modules=[],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    return trained(peft.get_peft_model(mixtral(), config), examples(ROWS), folder, device)


def _on_disk(folder):
    return post_training.saved(llama(attention_dropout=0.2), folder)


def dpo(folder, device):
    common = arguments(folder, device, disable_dropout=False)
    return finished(post_training.dpo(_on_disk(folder), common, ROWS))


def grpo(folder, device):
    common = arguments(folder, device, num_iterations=2, top_entropy_quantile=0.5)
    return finished(post_training.grpo(_on_disk(folder), common, ROWS))


def rloo(folder, device):
    common = arguments(folder, device, max_steps=2, num_generations=2, max_completion_length=4)
    data, config = post_training.dataset("prompt", rows=ROWS), trl.RLOOConfig(**common)
    return finished(trl.RLOOTrainer(_on_disk(folder), post_training.reward, config, data))


def distillation(folder, device):
    common = arguments(folder, device, max_steps=2, max_completion_length=4)
    data, config = post_training.dataset("prompt", rows=ROWS), trl.DistillationConfig(**common)
    return finished(trl.DistillationTrainer(_on_disk(folder), llama(1), config, data))


def kto(folder, device):
    data = post_training.dataset("prompt", "completion", rows=16)
    data = data.add_column("label", [index % 2 == 0 for index in range(16)])
    config = trl.KTOConfig(**arguments(folder, device, max_steps=2))
    return finished(trl.KTOTrainer(_on_disk(folder), args=config, train_dataset=data))


# Each run, and the settings of `enable` beside `exact`.
RUNS = {run: {} for run in (language_model, grouped_by_length, stream, vision_language_model)}
RUNS |= {run: {} for run in (diffusion, dpo, kto, grpo, rloo, distillation)}
RUNS |= {whisper: {"stage": 0}, sft: {"experts": True}, adapted_experts: {"experts": True}}
