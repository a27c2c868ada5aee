"""Loops of one's own under accelerate, after `enable`."""

import warnings

import accelerate
import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from support.trainers import isolated, llama, on_isoshard
from torch import nn
from torch.distributed import fsdp
from torch.utils.data import DataLoader

import isoshard
from isoshard.integrations.accelerate import enable
from isoshard.runtime.errors import ExactnessWarning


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
@pytest.mark.parametrize(
    "cause",
    [
        None,
        "buffer",
        "no prepared loader",
        "loss.backward",
        "scheduler",
        "one loader",
        "used again",
    ],
)
def test_what_depends_on_the_ranks_is_named(cause, device):
    with on_isoshard(exact=True), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accelerator = Accelerator()
        norm = nn.BatchNorm1d(3) if cause == "buffer" else nn.Identity()
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), norm)
        optimizer = torch.optim.SGD(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5 if cause == "scheduler" else 1)
        loaders = [DataLoader(torch.randn(rows, 3), 2) for rows in (14, 20)]
        model, optimizer, schedule, loader, longer = accelerator.prepare(
            model, optimizer, schedule, *loaders
        )
        batches = list(loader) if cause == "no prepared loader" else loader
        for batch, _ in zip(batches, longer if cause == "one loader" else range(9), strict=False):
            loss = model(batch).sum()
            loss.backward() if cause == "loss.backward" else accelerator.backward(loss)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
            if cause == "used again":
                accelerator.backward(model(batch).sum())
                optimizer.step(), optimizer.zero_grad()
    told = [str(each.message) for each in caught if each.category is ExactnessWarning]
    assert [cause in message for message in told] == ([True] if cause else [])


@pytest.mark.ranks(2)
def test_orders_change_with_a_new_seed_and_after_a_break(device):
    def first_batches(seed):
        torch.manual_seed(seed)
        loader = Accelerator().prepare(DataLoader(range(100), 8, shuffle=True))
        batches = [next(iter(loader)).tolist() for _ in range(2)]
        assert torch.initial_seed() == seed
        return batches

    with on_isoshard(exact=True):
        (first, second), other, again = map(first_batches, (0, 1, 0))
    assert [first, second] == again and second != first != other[0]


@pytest.mark.ranks(2)
def test_updates_stay_in_step_after_resuming_with_another_accumulation(tmp_path):
    def updates(accelerator):
        for _ in range(accelerator.gradient_accumulation_steps):
            with accelerator.accumulate():
                yield accelerator.sync_gradients

    with on_isoshard():
        accelerator = Accelerator(gradient_accumulation_steps=2)
        assert list(updates(accelerator)) == [False, True]
        accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        accelerator.gradient_accumulation_steps = 3
        accelerator.load_state(tmp_path)
        assert list(updates(accelerator)) == [False, False, True]


@pytest.mark.ranks(2)
def test_peers_count_as_one_process(device):
    with on_isoshard(tensor=2):
        accelerator = Accelerator()
        with accelerator.split_between_processes([0, 1, 2]) as part:
            assert part == accelerate.utils.gather_object(part) == [0, 1, 2]
        loader = accelerator.prepare(DataLoader(range(3), 2))
        assert [batch.tolist() for batch in loader] == [[0, 1], [2]]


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


@pytest.mark.ranks(4)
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
