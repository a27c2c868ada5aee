"""Correct trainings pass, however they are written."""

import runpy
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import toys
from support.trainings import ENGINES, Training
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

import isoshard

SOAK = Path(__file__).parents[2] / "benchmarks" / "check_soak.py"
NAMES = {"0.weight", "0.bias", "2.weight", "2.bias"}


def passing(train, **options):
    report = isoshard.check(train, **options)
    assert report.ok, str(report)
    return report.comparisons[0]


def stepped(comparison, step=3):
    return {cell.parameter for cell in comparison.cells if cell.step == step}


def nothing(model):
    pass


def test_a_short_soak_has_no_false_alarm(capsys):
    assert runpy.run_path(SOAK)["main"](["--runs", str(len(ENGINES))]) == 0
    assert f"0 false alarms in {len(ENGINES)} runs" in capsys.readouterr().out


def test_exact_training_is_bit_identical_and_takes_no_further_runs():
    runs = []
    report = isoshard.check(Training("exact"), ranks=3, progress=runs.append)
    assert report.identical
    assert str(report) == "EQUAL on 3 ranks: bit-identical to one process for 3 steps"
    assert runs == ["3 ranks", "one process"]


def test_tolerances_follow_the_precision():
    def tolerance(precision):
        cells = passing(Training("ddp", precision=precision), steps=1).cells
        return next(c for c in cells if (c.parameter, c.step) == ("head.weight", 1)).tolerance

    assert 1e-7 < tolerance("fp32") < 2e-5
    assert 4e-3 < tolerance("autocast") < 0.1


def test_observing_changes_nothing_and_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def train(folder):
        def save(model, step):
            if dist.get_world_size() == 2 and dist.get_rank() == 0:
                torch.save((model.state_dict(), torch.get_rng_state()), folder / f"{step}.pt")

        folder.mkdir(exist_ok=True)
        toys.train(partial(toys.network, nn.RReLU()), after=save, steps=5)

    isoshard.check(partial(train, tmp_path / "seen"))
    isoshard.spawn(train, 2, tmp_path / "unseen")
    assert sorted(path.name for path in (tmp_path / "seen").iterdir()) == ["0.pt", "1.pt"]
    seen, unseen = (torch.load(tmp_path / name / "1.pt") for name in ("seen", "unseen"))
    torch.testing.assert_close(seen, unseen, rtol=0, atol=0)


def test_fsdp2_over_tensor_parallelism_has_strided_shards():
    def train():
        shape = (2, 2) if dist.get_world_size() == 4 else (1, 1)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
        model = tp.parallelize_module(toys.network(), mesh["tensor"], plan)
        fully_shard(model, mesh=mesh["data"])
        mine = mesh.get_local_rank("data")
        toys.train(
            lambda: model, data=lambda s: toys.whole_batch(s).chunk(shape[0])[mine], reduce=nothing
        )

    assert stepped(passing(train, ranks=4)) == NAMES


def test_sharded_slices_of_isoshards_tensor_parallelism():
    def train():
        mesh = isoshard.mesh(tensor=min(dist.get_world_size(), 2))
        plan = {"0": "colwise", "2": "rowwise"}
        model = isoshard.shard(isoshard.tensor_parallel(toys.network(), mesh=mesh, plan=plan))
        shares, mine = mesh["shard"].size(), mesh.get_local_rank("shard")
        toys.train(
            lambda: model, data=lambda s: toys.whole_batch(s).chunk(shares)[mine], reduce=nothing
        )

    assert stepped(passing(train, ranks=4)) == NAMES


def test_mixed_precision_and_an_optimizer_that_needs_whole_matrices():
    def make():
        model = toys.network()
        model[0].bias = model[2].bias = None
        return isoshard.shard(model, precision=isoshard.Precision(compute=torch.bfloat16))

    def muon(params):
        return isoshard.ShardedOptimizer(params, torch.optim.Muon, lr=0.01)

    comparison = passing(partial(toys.train, make, reduce=nothing, optimizer=muon))
    assert stepped(comparison) == {"0.weight", "2.weight"}


def test_a_function_that_is_written_for_gpus():
    def train():
        from torch.cuda import Event

        torch.cuda.set_device(dist.get_rank() % torch.accelerator.device_count())
        torch.get_device_module("cuda").synchronize()
        assert isinstance(Event(), torch.cuda.Event)
        toys.train(lambda: toys.network().cuda())

    assert "stand-ins for torch.cuda" in passing(train, steps=1).notes[0]


def test_wrappers_leave_names_alone():
    def make():
        model = toys.network()
        model[0] = checkpoint_wrapper(model[0])
        return torch.compile(DistributedDataParallel(model), backend="eager")

    comparison = passing(partial(toys.train, make, reduce=nothing), reference=toys.train, steps=2)
    assert stepped(comparison, 2) == NAMES


def test_a_reference_with_other_names_is_matched_by_shape():
    plain = partial(toys.train, lambda: nn.Sequential(toys.network()))
    assert stepped(passing(toys.train, reference=plain)) == NAMES


def test_a_closure_and_two_models_with_an_optimizer_each():
    def train():
        first, second = toys.network(), nn.Linear(3, 1)
        optimizers = toys.adam(first.parameters()), torch.optim.SGD(second.parameters(), lr=0.1)

        def closure(step):
            second(first(toys.share(step))).square().mean().backward()
            toys.average(nn.Sequential(first, second))

        for step in range(100):
            optimizers[0].step(closure=partial(closure, step))
            optimizers[1].step()
            first.zero_grad()
            second.zero_grad()

    comparison = passing(train)
    assert stepped(comparison) == NAMES | {"Linear.weight", "Linear.bias"}
    assert any(cell.error for cell in comparison.cells if cell.kind == "gradient")


@pytest.mark.parametrize("divisor", ["loss", "gradient"])
def test_an_optimizer_that_reduces_gradients_itself(divisor):
    class Reducing(torch.optim.Adam):
        def step(self):
            for param in self.param_groups[0]["params"]:
                dist.all_reduce(param.grad)
                param.grad /= dist.get_world_size() if divisor == "gradient" else 1
            super().step()

    def divide(model):
        for param in model.parameters():
            param.grad /= dist.get_world_size() if divisor == "loss" else 1

    comparison = passing(partial(toys.train, reduce=divide, optimizer=Reducing), steps=2)
    assert comparison.notes == ("Gradients are reduced inside the optimizer's step.",)


def test_bare_tensors_sparse_gradients_and_frozen_weights():
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 5, sparse=True), nn.Linear(5, 2), nn.Linear(2, 2))
        model[1].requires_grad_(False)
        scale = torch.tensor(2.0, requires_grad=True)
        optimizer = torch.optim.SGD([model[0].weight, scale], lr=0.1)
        for step in range(2):
            (model(toys.share(step).abs().long()) * scale).square().mean().backward()
            for param in model[0].weight, scale:
                dist.all_reduce(param.grad)
                param.grad /= dist.get_world_size()
            optimizer.step()
            optimizer.zero_grad()

    comparison = passing(train)
    assert stepped(comparison, 2) == {"0.weight", "parameter#1"}
    assert "1.weight" in stepped(comparison, 0)
    assert comparison.notes == (
        "The training ended after 2 of 3 steps.",
        "No optimizer stepped `2.weight` and `2.bias`.",
    )


def test_a_failure_while_the_script_is_being_stopped_does_not_count():
    def train():
        try:
            toys.train()
        finally:
            raise SystemExit("interrupted")

    assert passing(train).steps == 3
