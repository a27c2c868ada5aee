"""`SFTTrainer` with LoRA, in bf16. The mistake: a norm is unfrozen after DDP has wrapped it."""

from datasets import Dataset
from peft import LoraConfig
from tiny import BUG, TEXTS, language_model, tokenizer
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Unfreeze(TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
        norm = model.get_base_model().transformer.ln_f.requires_grad_()
        optimizer.param_groups[0]["params"] += norm.parameters()


SFTTrainer(
    model=language_model(),
    args=SFTConfig(output_dir="sft", per_device_train_batch_size=4, learning_rate=1e-3),
    train_dataset=Dataset.from_dict({"text": TEXTS}),
    processing_class=tokenizer(),
    peft_config=LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"),
    callbacks=[Unfreeze()] * BUG,
).train()
