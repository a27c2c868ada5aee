"""`Trainer` on padded text, with checkpoints. The mistake: each device counts its own tokens."""

from tiny import BUG, TEXTS, language_model, tokenizer
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

words = tokenizer()
arguments = TrainingArguments(
    output_dir="model",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    num_train_epochs=1,
    save_steps=1,
    average_tokens_across_devices=not BUG,
)
collator = DataCollatorForLanguageModeling(words, mlm=False)
data = [{"input_ids": words(text).input_ids} for text in TEXTS]
Trainer(language_model(), arguments, data_collator=collator, train_dataset=data).train()
