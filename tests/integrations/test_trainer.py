"""transformers' Trainer, after `enable`."""

import peft
import pytest
import torch
import transformers
from support.trainers import (
    VOCABULARY,
    alone,
    assert_close,
    engine_of,
    examples,
    isolated,
    llama,
    on_fsdp2,
    on_isoshard,
    options,
    outcome,
)
from torch import nn
from torch.utils.data import IterableDataset

import isoshard
from isoshard.runtime.errors import ExactnessWarning


def trainer_for(model, folder, device, **changes):
    arguments = transformers.TrainingArguments(**options(folder, device, **changes))
    return transformers.Trainer(model, arguments, None, examples(24), examples(4))


def train(model, folder, device, *, resume=None, **changes):
    trainer = trainer_for(model, folder, device, **changes)
    trainer.train(resume_from_checkpoint=resume)
    return outcome(trainer, ("loss", "grad_norm"))


@pytest.mark.ranks(2, timeout=300)
def test_trainer_gives_fsdp2s_results(tmp_path, device):
    def run(name, model=None, *, resume=None, **config):
        model = llama() if model is None else model
        trainer = trainer_for(
            model,
            tmp_path / name,
            device,
            fsdp=True,
            fsdp_config=config,
            optim_args="momentum=0.9",
            save_strategy="steps",
            save_steps=2,
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-2"))
        engines.append(engine_of(model))
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        state = trainer.accelerator.get_state_dict(model)
        return {"loss": [before, *losses]}, state

    engines, sharded = [], {"state_dict_type": "SHARDED_STATE_DICT"}
    with on_fsdp2():
        expected = run("theirs", **sharded)
    with on_isoshard():
        assert_close(run("resumed", resume="theirs", **sharded), expected)
        model = llama()
        config = {"activation_checkpointing": True, "reshard_after_forward": False}
        assert_close(run("checkpointed", model, cpu_offload=True, **config), expected)
        wrappers = [name for name, _ in model.named_modules() if name.endswith("wrapped_module")]
        assert len(wrappers) == 2
        assert_close(run("by shard", isoshard.shard(llama(), stage=1)), expected)
        model = llama()
        for module in *model.model.layers, model:
            isoshard.fully_shard(module)
        assert_close(run("by fully_shard", model), expected)
    assert engines == ["torch"] + ["isoshard"] * 4


@pytest.mark.ranks(2, timeout=300)
def test_precision_comes_from_the_trainer_and_from_the_settings(tmp_path, device):
    def run(name):
        model, seen = llama(hidden_size=64, intermediate_size=64).bfloat16(), []
        layer = model.model.layers[0].mlp.up_proj
        layer.register_forward_hook(lambda module, *_: seen.append(module.weight.detach().clone()))
        result = train(model, tmp_path / name, device, fsdp=True, bf16=True, max_steps=1)
        assert (layer.weight.dtype, seen[0].dtype) == (torch.float32, torch.bfloat16)
        return result, seen[0]

    with on_fsdp2():
        expected, weight = run("theirs")
    with on_isoshard():
        assert_close(run("ours")[0], expected, 1e-2)
    with on_isoshard(precision=isoshard.Precision(gather_format="fp8")):
        _, rounded = run("fp8")
    assert 0 < (rounded - weight).norm() < 0.05 * weight.norm()


@pytest.mark.ranks(2, timeout=300)
def test_adapters_on_a_sharded_model(tmp_path, device):
    def adapted(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(r=1, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    with on_fsdp2():
        expected = train(adapted(llama()), tmp_path / "theirs", device, fsdp=True)
    with on_isoshard():
        assert_close(train(adapted(isoshard.shard(llama())), tmp_path / "a", device), expected)


@pytest.mark.ranks(2, timeout=300)
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learned_prompt_is_saved_by_one_rank_and_resumes(kind, tmp_path, device):
    def run(name, **changes):
        model = peft.get_peft_model(llama(), kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
        saving = {"save_strategy": "steps", "save_steps": 2, "optim_args": "momentum=0.9"}
        return train(model, tmp_path / name, device, **saving, **changes)

    with isolated():
        expected = run("ddp")
    with on_isoshard(exact=True):
        assert_close(run("ours"), expected)
    with on_isoshard():
        assert_close(run("resumed", resume=str(tmp_path / "ours" / "checkpoint-2")), expected)


@pytest.mark.ranks(2, timeout=300)
def test_tensor_parallelism_gives_ddps_results_with_a_plain_sgd_of_ones_own(tmp_path, device):
    def run(name, steps, resume=None):
        model = llama()
        arguments = options(tmp_path / name, device, gradient_accumulation_steps=steps)
        arguments |= {
            "save_strategy": "steps",
            "save_steps": 2,
            "include_num_input_tokens_seen": True,
        }
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(**arguments),
            train_dataset=examples(24),
            optimizers=(torch.optim.SGD(model.parameters(), 0.3), None),
        )
        trainer.train(resume_from_checkpoint=resume)
        logs, weights = outcome(trainer, ("loss", "grad_norm", "num_input_tokens_seen"))
        return logs | {"logits": [trainer.predict(examples(5)).predictions]}, weights

    with isolated():
        expected = run("ddp", 2)
    with on_isoshard(tensor=2):
        assert_close(run("tensor", 4), expected)
    with on_isoshard():
        assert_close(run("resumed", 2, str(tmp_path / "tensor" / "checkpoint-2")), expected)


class Bigrams(nn.Module):
    """A language model that is quick to compile."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, 4)
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, input_ids, labels):
        hidden = self.blocks[1](self.blocks[0](self.table(input_ids)))
        logits = (hidden @ self.table.weight.T).flatten(0, 1)
        return {"loss": nn.functional.cross_entropy(logits, labels.flatten())}


@pytest.mark.ranks(2)
def test_compilation(tmp_path, device):
    with on_isoshard():
        expected = train(Bigrams(), tmp_path / "eager", device)
    torch.compiler.reset()
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with on_isoshard():
        compiled = {"torch_compile": True, "torch_compile_backend": "eager"}
        compiled["tf32"] = False  # which compiling would turn on
        assert_close(train(Bigrams(), tmp_path / "compiled", device, **compiled), expected)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before


class Forgetful(Bigrams):
    def forward(self, input_ids, labels, **ignored):
        return super().forward(input_ids, labels)


@pytest.mark.ranks(2)
def test_evaluating_a_model_that_ignores_the_token_count(tmp_path, device):
    """As BERT does. Under DDP its loss is multiplied by the number of ranks."""
    with alone():
        expected = trainer_for(Forgetful(), tmp_path, torch.device("cpu")).evaluate()["eval_loss"]
    with on_isoshard(exact=True):
        found = trainer_for(Forgetful(), tmp_path, device).evaluate()["eval_loss"]
    assert found == pytest.approx(expected)


class SizedStream(IterableDataset):
    def __iter__(self):
        return iter(examples(9))

    def __len__(self):
        return 9


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [{"tensor": 2}, {"exact": True}])
def test_a_stream_that_doesnt_fill_stops_early_on_the_best_model(layout, rank, tmp_path, device):
    def run(name, device, steps):
        changes = {"gradient_accumulation_steps": steps, "max_steps": -1, "num_train_epochs": 5}
        changes |= {"eval_strategy": "epoch", "save_strategy": "epoch", "greater_is_better": True}
        common = options(tmp_path / name, device, load_best_model_at_end=True, **changes)
        trainer = transformers.Trainer(
            llama(),
            transformers.TrainingArguments(**common),
            train_dataset=SizedStream(),
            eval_dataset=SizedStream(),
            compute_metrics=lambda found: {"rows": len(found.label_ids)},
            callbacks=[transformers.EarlyStoppingCallback(1)],
        )
        trainer.train()
        return outcome(trainer, ("loss", "grad_norm", "eval_loss", "eval_rows"))

    with alone():
        expected = run(f"plain-{rank}", torch.device("cpu"), 2)
    assert expected[0]["eval_rows"] == [9, 9]
    with on_isoshard(**layout):
        assert_close(run("ours", device, layout.get("tensor", 1)), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_from_ddp_resumes(lora, tmp_path, device):
    def run(name, **changes):
        model = llama()
        if lora:
            config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        saving = {"save_strategy": "steps", "save_steps": 2, "optim_args": "momentum=0.9"}
        return train(model, tmp_path / name, device, **saving, **changes)

    with isolated():
        expected = run("ddp")
    with on_isoshard(tensor=2):
        resume = str(tmp_path / "ddp" / "checkpoint-2")
        assert_close(run("ours", resume=resume, gradient_accumulation_steps=4), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("average_tokens_across_devices", {"average_tokens_across_devices": False}),
        ("batch_rebalance", {"train_sampling_strategy": "batch_rebalance"}),
        ("split_batches", {"accelerator_config": {"split_batches": True}}),
    ],
)
def test_options_that_depend_on_the_ranks_are_named(name, changes, tmp_path, device):
    """The last step has a filler, or half a batch."""
    with on_isoshard(exact=True), pytest.warns(ExactnessWarning, match=name):
        config = transformers.TrainingArguments(**options(tmp_path, device, **changes))
        trainer = transformers.Trainer(llama(), config, None, examples(9))
        trainer.train()
        assert all(weight.isfinite().all() for weight in outcome(trainer)[1].values())
