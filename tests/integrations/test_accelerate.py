"""accelerate and transformers' Trainer, after `enable`."""

import os
import re
import warnings
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from support import exact_runs
from support.trainers import (
    VOCABULARY,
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
from torch.distributed import fsdp
from torch.utils.data import DataLoader

import isoshard
from isoshard.integrations import seams
from isoshard.integrations.accelerate import enable
from isoshard.runtime.errors import ExactnessWarning

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/trainers.md").read_text()


def trainer_for(model, folder, device, **changes):
    arguments = transformers.TrainingArguments(**options(folder, device, **changes))
    return transformers.Trainer(model, arguments, None, examples(24), examples(4))


def train(model, folder, device, *, resume=None, **changes):
    trainer = trainer_for(model, folder, device, **changes)
    trainer.train(resume_from_checkpoint=resume)
    return outcome(trainer, ("loss", "grad_norm"))


def run_the_page(folder):
    os.chdir(folder)
    (script,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    with isolated():
        exec(script, namespace := {})
    losses = [entry["loss"] for entry in namespace["trainer"].state.log_history[:-1]]
    assert losses[-1] < losses[0]
    assert engine_of(namespace["model"]) == "isoshard"


def test_the_page_runs_and_exact_gives_the_same_weights_on_any_ranks(tmp_path, device):
    """One test, since new ranks take seconds to import transformers."""

    def run(train, name, **options):
        if device.type != "cpu":
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            torch.use_deterministic_algorithms(True)
        warnings.simplefilter("error", ExactnessWarning)
        warnings.filterwarnings("error", ".*gathered whole")
        with on_isoshard(exact=True, **exact_runs.RUNS[train]):
            accelerate.PartialState(cpu=device.type == "cpu")
            return train(tmp_path / name / train.__name__, device, **options)

    def alone():
        """With no launcher, and no FSDP configuration."""
        for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
            os.environ.pop(name, None)
        return {train.__name__: run(train, "alone") for train in exact_runs.RUNS}

    def together():
        run_the_page(tmp_path)  # It makes the process group.
        results = [(train.__name__, run(train, "three")) for train in exact_runs.RUNS]
        for train, more in (exact_runs.language_model, {}), (exact_runs.diffusion, {"workers": 1}):
            resume = str(tmp_path / "alone" / train.__name__ / "checkpoint-3")
            results.append((train.__name__, run(train, "resumed", resume=resume, **more)))
        return results

    launch = {"process_group": False, "device": device.type, "threads": 1}
    (expected,) = isoshard.spawn(alone, 1, **launch)
    for name, (logs, weights) in isoshard.spawn(together, 3, **launch)[0]:
        assert logs["grad_norm"] == expected[name][0]["grad_norm"], name
        assert min(logs["grad_norm"]) > 0.1, "every step is clipped"
        torch.testing.assert_close(weights, expected[name][1], rtol=0, atol=0)
        torch.testing.assert_close(logs, expected[name][0], rtol=1e-5, atol=1e-6)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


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


def network(seed):
    """On the last ranks, several shards are empty."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 1), nn.Linear(1, 1), nn.Linear(1, 4), nn.Linear(4, 1))


def steps(model, optimizer, batches, accelerator=None):
    for pair in batches:
        if accelerator is None:
            model(pair).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            continue
        for batch in pair[:, accelerator.process_index]:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()


@pytest.mark.ranks(4)
def test_a_loop_of_ones_own(rank, tmp_path, device):
    def optimizer_of(model):
        groups = [{"params": m.parameters(), "lr": 0.1 * (i + 1)} for i, m in enumerate(model)]
        return torch.optim.SGD(groups, momentum=0.9)

    plain = network(0).to(device)
    batches = torch.randn(3, 2, 4, 5, 3).to(device)  # step, micro-batch, rank, row
    steps(plain, optimizer_of(plain), batches)
    hybrid = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
    for index, (config, wrap) in enumerate([(hybrid, lambda m: m), (None, isoshard.shard)]):
        with on_isoshard():
            accelerator = Accelerator(gradient_accumulation_steps=2, parallelism_config=config)
            model = wrap(network(rank))
            model, optimizer = accelerator.prepare(model, optimizer_of(model))
            assert model[2].weight.to_local().shape == (2 if config else 1, 1)
            steps(model, optimizer, batches[:1], accelerator)
            accelerator.save_state(tmp_path / str(index))
            steps(model, optimizer, batches[:1], accelerator)
            accelerator.load_state(tmp_path / str(index))
            steps(model, optimizer, batches[1:], accelerator)
        torch.testing.assert_close(
            isoshard.full_state_dict(model), plain.state_dict(), check_device=False
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tensor", [1, 2])
def test_what_works_under_ddp(tensor, tmp_path, device):
    """Two models under one optimizer, prepared apart, and a schedule over all ranks' steps."""

    def run(name, size):
        accelerator = Accelerator(cpu=device.type == "cpu")
        first, second = network(0), network(1)
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1, 0.9)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 16 // size)
        loader = DataLoader(torch.randn(16, 3), size)
        first, second, loader = accelerator.prepare(first, second, loader)
        optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
        rows = 0
        for batch in loader:
            with first.no_sync():
                accelerator.backward((first(batch) + second(batch)).square().mean())
            accelerator.backward((first(batch) - second(batch)).square().mean())
            accelerator.clip_grad_value_([*first.parameters(), *second.parameters()], 0.5)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            rows += accelerator.reduce(torch.tensor(len(batch), device=device), "sum").item()
        accelerator.save_state(tmp_path / name)
        accelerator.wait_for_everyone()
        accelerator.load_state(tmp_path / name)
        models = map(accelerator.unwrap_model, (first, second))
        return rows, scheduler.get_last_lr(), list(map(isoshard.full_state_dict, models))

    with isolated():
        expected = run("ddp", 2)
    with on_isoshard(tensor=tensor, plan={"2": "colwise", "3": "rowwise"}):
        torch.testing.assert_close(run("ours", 2 * tensor), expected)


@pytest.mark.ranks(2)
def test_a_loop_that_reads_ahead_is_warned_and_drops_no_batch(device):
    with on_isoshard(exact=True):
        accelerator, model = Accelerator(), nn.Linear(1, 1, bias=False)
        model, loader = accelerator.prepare(model, DataLoader(torch.tensor([[1.0], [2], [4]])))
        batches = iter(loader)
        with pytest.warns(ExactnessWarning, match="several batches"):
            for batch in [next(batches), next(batches)]:
                accelerator.backward(model(batch).sum())
    assert model.weight.grad.full_tensor().item() == (1 + 2 + 4 + 4) / 2


@pytest.mark.ranks(2)
@torch.compiler.set_stance("force_eager")  # torchao would compile its step
def test_quantized_optimizer_state_resumes(tmp_path, device):
    from torchao.optim import AdamW8bit

    def run(*, resume):
        torch.manual_seed(0)
        model, batches = nn.Linear(128, 65, bias=False), torch.randn(2, 1, 2, 3, 128).to(device)
        with on_isoshard():
            accelerator = Accelerator()
            model, optimizer = accelerator.prepare(model, AdamW8bit(model.parameters(), lr=0.1))
            if resume:
                accelerator.load_state(tmp_path)
            else:
                steps(model, optimizer, batches[:1], accelerator)
                accelerator.save_state(tmp_path)
            steps(model, optimizer, batches[1:], accelerator)
        moment = optimizer.state[model.weight]["exp_avg"].to_local()
        return type(moment).__name__, model.weight.to_local()

    (kind, weight), (resumed_kind, resumed) = run(resume=False), run(resume=True)
    assert kind == resumed_kind == ("Tensor", "OptimState8bit")[len(weight) == 32]
    torch.testing.assert_close(resumed, weight, rtol=0, atol=2e-3)


@pytest.mark.ranks(3)
def test_ignored_weights_are_loaded(rank):
    with on_isoshard(exact=True):
        with torch.device("meta" if rank else "cpu"):
            model = network(0)
        config = FullyShardedDataParallelPlugin(
            fsdp_version=2, cpu_ram_efficient_loading=True, ignored_modules="3"
        )
        Accelerator(fsdp_plugin=config).prepare(model, torch.optim.SGD(model.parameters()))
    assert type(model[3].weight) is nn.Parameter
    torch.testing.assert_close(isoshard.full_state_dict(model), network(0).state_dict())


@pytest.mark.ranks(2)
def test_refusals_and_undoing(monkeypatch):
    def functions():
        owners = Accelerator, accelerate.accelerator, accelerate.PartialState
        return [dict(vars(owner)) for owner in (*owners, accelerate.state.AcceleratorState)]

    before = functions()
    for settings, error, message in [
        ({"stages": 2}, TypeError, "`stages`"),
        ({"stage": 4}, ValueError, "stage must be"),
        ({"pipeline": 2}, ValueError, "can't take a pipeline"),
        ({"reduce": "sum"}, ValueError, "average over the ranks"),
    ]:
        with pytest.raises(error, match=message):
            enable(**settings)
    for make, message in [
        (lambda: Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(1)), "not FSDP1"),
        (lambda: Accelerator(parallelism_config=ParallelismConfig(tp_size=3)), "multiply to 3"),
        (lambda: Accelerator().prepare(isoshard.parallelize(llama(), tensor=2)), "Pass tensor=2"),
        (lambda: Accelerator().prepare(isoshard.parallelize(llama(), pipeline=2)), "a pipeline"),
        (lambda: Accelerator().prepare(fsdp.fully_shard(network(0))), "torch's fully_shard"),
    ]:
        with on_isoshard(), pytest.raises(ValueError, match=message):
            make()
    with on_isoshard(), pytest.raises(TypeError, match="Pass a stock one"):
        model = network(0)
        Accelerator().prepare(model, isoshard.ShardedOptimizer(model.parameters(), torch.optim.SGD))
    with isolated():
        Accelerator()
        with pytest.raises(RuntimeError, match="before making one"):
            enable()
    with isolated(), monkeypatch.context() as patch:
        patch.delenv("LOCAL_RANK")
        accelerate.PartialState()
        with enable(), pytest.raises(RuntimeError, match="before making TrainingArguments"):
            Accelerator()
    with monkeypatch.context() as patch:
        patch.setattr(accelerate.accelerator, "fsdp2_prepare_model", lambda model: model)
        with pytest.raises(RuntimeError, match=r"fsdp2_prepare_model.*accelerate==1\."):
            enable()
    assert functions() == before


def test_the_tested_versions_are_the_pinned_ones():
    pins = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "requirements-dev.txt").read_text()))
    assert seams.TESTED.items() <= pins.items()
    assert all(f"{name} {pins[name]}" in PAGE for name in ("accelerate", "transformers", "trl"))
