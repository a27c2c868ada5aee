"""When the check can't tell it says why, and a run that fails comes with its stacks."""

import os
import random
import resource
import signal
import tempfile
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import toys
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import isoshard


def finding(train, verdict, cause, **options):
    report = isoshard.check(train, **{"steps": 2, **options})
    assert (report.verdict, report.finding and report.finding.cause) == (verdict, cause), str(
        report
    )
    assert not report
    return report.finding


def test_no_optimizer_step_is_never_a_pass():
    found = finding(lambda: print("nothing to do"), "inconclusive", "no-step")
    assert "nothing to do" in found.details


def test_unseeded_weights_are_not_repeatable():
    def make():
        return nn.parallel.DistributedDataParallel(nn.Linear(5, 3))

    found = finding(partial(toys.train, make), "inconclusive", "unrepeatable")
    assert (found.step, found.parameter) == (0, "weight")


def test_unseeded_replicas_are_wrong_even_so():
    finding(partial(toys.train, lambda: nn.Linear(5, 3)), "different", "seeds")


@pytest.mark.parametrize(("jitter", "cause"), [(1e-2, "unrepeatable"), (1e-5, None)])
def test_unseeded_data_is_tolerated_only_at_the_level_of_rounding(jitter, cause):
    def data(step):
        generator = torch.Generator().manual_seed(os.getpid())
        return (x := toys.share(step)) + jitter * torch.randn(x.shape, generator=generator)

    report = isoshard.check(partial(toys.train, data=data), steps=2)
    assert (report.finding and report.finding.cause) == cause
    assert "not repeatable" in str(report)


def test_a_batch_that_grows_with_the_ranks():
    train = partial(toys.train, data=lambda step: toys.whole_batch(step + 100 * dist.get_rank()))
    found = finding(train, "inconclusive", "data")
    assert "80 values over all ranks, against 40" in found.message


def test_ranks_that_all_take_the_first_share():
    def data(step):
        return toys.whole_batch(step).chunk(dist.get_world_size())[0]

    assert (
        "20 of the 40" in finding(partial(toys.train, data=data), "different", "same-data").message
    )


def test_ranks_that_repeat_the_whole_job_are_never_equal():
    finding(partial(toys.train, data=toys.whole_batch), "different", "same-data")

    def pairs(step):
        shares = max(dist.get_world_size() // 2, 1)
        return toys.whole_batch(step).chunk(shares)[dist.get_rank() // 2]

    found = finding(partial(toys.train, data=pairs), "different", "same-data", ranks=4)
    assert found.message.startswith("Ranks 0-1 ")


@pytest.mark.parametrize("through_wrapper", [True, False])
def test_a_validation_on_one_rank_is_not_divided_work(through_wrapper):
    def validate(model, step):
        if dist.get_rank() == 0:
            (model if through_wrapper else model[0])(toys.whole_batch(9))

    finding(partial(toys.train, data=toys.whole_batch, after=validate), "different", "same-data")


@pytest.mark.parametrize(
    ("loss", "verdict", "cause"),
    [
        (lambda y: (y - torch.randn_like(y)).square().mean(), "inconclusive", "random"),
        (
            lambda y: (y[:, 0] - y.new([random.random() for _ in y])).square().mean(),
            "inconclusive",
            "random",
        ),
        (lambda y: y.square().sum() / 2, "inconclusive", "batch-size"),
        (lambda y: y.square().mean() / dist.get_world_size(), "different", "divided"),
    ],
)
def test_losses_that_change_when_one_process_has_all_samples(loss, verdict, cause):
    def train():
        torch.manual_seed(0)
        random.seed(0)
        model, data = nn.parallel.DistributedDataParallel(nn.Linear(4, 3)), torch.randn(16, 4)
        optimizer = toys.adam(model.parameters())
        for x in DataLoader(data, batch_size=2, sampler=DistributedSampler(data)):
            loss(model(x)).backward()
            optimizer.step()
            optimizer.zero_grad()

    finding(train, verdict, cause)


@pytest.mark.parametrize("cause", ["not-divided", None])
def test_without_modules_only_the_losses_can_show_divided_work(cause):
    def train():
        weight = torch.ones(5, requires_grad=True)
        optimizer = toys.adam([weight])
        for step in range(2):
            ((toys.whole_batch if cause else toys.share)(step) @ weight).square().mean().backward()
            dist.all_reduce(weight.grad.div_(dist.get_world_size()))
            optimizer.step()
            optimizer.zero_grad()

    report = isoshard.check(train, steps=2)
    assert (report.finding and report.finding.cause) == cause


@pytest.mark.parametrize(
    ("layer", "verdict", "cause"),
    [(nn.RReLU(), "inconclusive", "random"), (nn.BatchNorm1d(8), "different", "batch-norm")],
)
def test_layers_that_depend_on_how_the_batch_is_cut(layer, verdict, cause):
    finding(partial(toys.train, partial(toys.network, layer)), verdict, cause)


def test_noise_that_would_hide_a_mistake():
    class Chaos(nn.Module):
        def forward(self, x):
            return (x * (1e7 + dist.get_world_size())).sin()  # apart by one rounding

    finding(partial(toys.train, partial(toys.network, Chaos())), "inconclusive", "noisy")


@pytest.mark.parametrize("factor", [0, torch.nan])
def test_gradients_that_say_nothing(factor):
    def spoil(model):
        for param in model.parameters():
            param.grad *= factor

    finding(partial(toys.train, reduce=spoil), "inconclusive", "no-signal")


def test_nans_on_the_ranks_alone_at_a_later_step():
    def data(step):
        return toys.share(step) * (torch.nan if (step, dist.get_rank()) == (1, 1) else 1)

    assert finding(partial(toys.train, data=data), "different", "not-finite").step == 2


def test_a_lossy_reduction_differs_unless_it_is_allowed_for():
    def compress(model):
        toys.average(model)
        for param in model.parameters():
            param.grad.copy_(param.grad.bfloat16() if dist.get_world_size() > 1 else param.grad)

    train = partial(toys.train, reduce=compress)
    finding(train, "different", "precision")
    assert isoshard.check(train, rtol=0.01, steps=2).ok


@pytest.mark.parametrize("kind", ["gradient", "weight"])
def test_under_exact_one_rounding_is_a_difference(kind):
    def train(micro):
        model = isoshard.shard(toys.network(), exact=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fault = 1 + 3e-7 * (dist.get_world_size() > 1)
        if kind == "weight":
            optimizer.register_step_post_hook(lambda *_: model[2].weight.data.mul_(fault))
        for step in range(2):
            with isoshard.microbatches(model, toys.whole_batch(step).chunk(micro())) as share:
                for item in share:
                    model(item).square().sum().backward()
            if kind == "gradient":
                model[2].weight.grad *= fault
            optimizer.step()
            optimizer.zero_grad()

    report = isoshard.check(partial(train, lambda: 4), steps=1)
    assert (report.verdict, report.finding.cause) == ("different", "inexact"), str(report)
    wrong = [(c.parameter, c.kind) for c in report.comparisons[0].cells if c.status == "different"]
    assert wrong == [("2.weight", kind)]
    if kind == "gradient":
        assert isoshard.check(partial(train, lambda: 4), steps=1, rtol=1e-6)
        report = isoshard.check(partial(train, dist.get_world_size), steps=1)
        assert report.ok and "other micro-batches" in report.comparisons[0].notes[0]


def test_bf16_that_cannot_be_compared_in_fp32_is_not_a_pass():
    def make():
        model = toys.network().bfloat16()
        assert model[0].weight.itemsize == 2
        return model

    train = partial(toys.train, make, data=lambda step: toys.share(step).bfloat16())
    assert "could not be compared in fp32" in finding(train, "inconclusive", "noisy").message
    assert isoshard.check(train, steps=2, rtol=0.02)


@pytest.mark.parametrize(
    ("reduced", "persistent", "cause"),
    [(False, True, "buffer"), (True, True, None), (False, False, None)],
)
def test_a_buffer_that_no_gradient_depends_on(reduced, persistent, cause):
    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(8), persistent)
            self.register_buffer("rank", torch.tensor(float(dist.get_rank())))

        def forward(self, x):
            mean = x.detach().mean(0)
            if reduced:
                dist.all_reduce(mean.div_(dist.get_world_size()))
            self.mean.lerp_(mean, 0.1)
            return x

    report = isoshard.check(partial(toys.train, lambda: toys.network(Mean())), steps=2)
    assert (report.finding and report.finding.cause) == cause, str(report)


def test_a_collective_missing_from_backward_is_located():
    def make():
        torch.manual_seed(1)
        model = toys.network(nn.Linear(8, 8))
        mask = torch.arange(8) % dist.get_world_size() == 0
        model[1].register_full_backward_hook(lambda _, inputs, __: (inputs[0] * mask,))
        return model

    found = finding(partial(toys.train, make), "different", "backward")
    assert "wrong up to `0.bias` and right from `1.weight`" in found.message


def test_replicas_that_step_differently():
    def optimizer(params):
        return torch.optim.SGD(params, lr=0.1 * (1 + dist.get_rank()))

    finding(partial(toys.train, optimizer=optimizer), "different", "drift")


def test_slices_made_by_hand_cannot_be_compared():
    train = partial(toys.train, lambda: nn.Linear(5, 4 // dist.get_world_size()))
    assert "[2, 5] on rank 0 and [4, 5]" in finding(train, "inconclusive", "incomparable").message


def test_fewer_steps_on_the_ranks():
    found = finding(lambda: toys.train(steps=2 // dist.get_world_size()), "different", "step-count")
    assert found.step == 2


def test_a_crash_comes_with_every_ranks_stack():
    def explode(model, step):
        if dist.get_rank() == 1:
            raise KeyError("planted")

    found = finding(partial(toys.train, after=explode), "different", "crash")
    assert found.step == 2
    assert "rank 1 raised KeyError: 'planted'" in found.message
    assert "in explode" in found.details
    assert "Rank 0" in found.details
    assert "dist.all_reduce(param.grad)" in found.details


def test_a_hang_comes_with_every_ranks_stack():
    def stall(model, step):
        if dist.get_rank() == 1:
            time.sleep(1000)

    found = finding(partial(toys.train, after=stall), "different", "hang", timeout=8)
    assert "time.sleep(1000)" in found.details
    assert "dist.all_reduce(param.grad)" in found.details


def test_a_training_that_fails_in_one_process_proves_nothing():
    def train():
        assert dist.get_world_size() == 2
        toys.train()

    assert "supply a plain reference" in finding(train, "inconclusive", "reference-failed").message


def test_a_full_disk_is_not_blamed_on_the_training(tmp_path, monkeypatch):
    def train():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard))
        try:
            toys.train()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    details = finding(train, "inconclusive", "recording").details
    assert "File too large" in details and "Traceback" not in details
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"train": "train.py"}, TypeError, "For a script, run `isoshard check`"),
        ({"train": lambda rank: None}, TypeError, "without arguments"),
        ({"reference": 3}, TypeError, "reference must be a function"),
        ({"ranks": ()}, ValueError, "2 or more"),
        ({"ranks": (1, 2)}, ValueError, "2 or more"),
        ({"ranks": "2,4"}, TypeError, "must be an integer"),
        ({"ranks": 1000}, ValueError, "between 1 and 256"),
        ({"steps": 0}, ValueError, "steps must be"),
        ({"rtol": float("nan")}, ValueError, "rtol must be"),
        ({"timeout": 0}, ValueError, "timeout must be positive"),
        ({"device": "abacus"}, ValueError, "not a device type"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        isoshard.check(**{"train": toys.train, **arguments})
