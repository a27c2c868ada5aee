"""A trainer's constants fold into one factor."""

import pytest
import torch

from isoshard.integrations import exact


def gradient(scale, ranks):
    weight = torch.tensor([0.3, 0.7], requires_grad=True)
    loss = scale(weight.square().sum() / torch.tensor(7))
    with exact.averaging(loss, ranks):
        (loss * 1024).backward()
    return weight.grad


@pytest.mark.parametrize("ranks", [1, 3, 7, 41, 61])
def test_the_gradient_is_that_of_one_process(ranks):
    weight = torch.tensor([0.3, 0.7], requires_grad=True)
    (weight.square().sum() / torch.tensor(7) * 1024).backward()
    assert torch.equal(gradient(lambda loss: loss.mul_(ranks), ranks), weight.grad)
    assert torch.equal(gradient(lambda loss: loss * 5 * ranks / 5, ranks), weight.grad)
    for steps in range(1, 9):
        alone = gradient(lambda loss, steps=steps: loss / (steps * ranks), 1)
        assert torch.equal(gradient(lambda loss, steps=steps: loss / steps, ranks), alone)
    assert torch.allclose(gradient(lambda loss: loss, ranks), weight.grad / ranks)
    shared = gradient(lambda loss: loss * 2 + loss.sin(), ranks)  # one term is no multiple of it
    assert torch.allclose(shared, weight.grad * (2 + torch.tensor(0.58 / 7).cos()) / ranks)
