"""Text classification with padding and a schedule. The mistake: the model is not prepared."""

import torch
import transformers
from accelerate import Accelerator
from tiny import BUG, TEXTS, classifier, tokenizer
from torch.utils.data import DataLoader

accelerator = Accelerator(gradient_accumulation_steps=2)
model, words = classifier().to(accelerator.device), tokenizer()
data = [{"input_ids": words(text).input_ids, "labels": i % 2} for i, text in enumerate(TEXTS)]
loader = DataLoader(
    data, shuffle=True, batch_size=3, collate_fn=transformers.DataCollatorWithPadding(words)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 3 * len(loader))
optimizer, loader, schedule = accelerator.prepare(optimizer, loader, schedule)
if not BUG:
    model = accelerator.prepare(model)
for _ in range(3):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
