import pytest
import torch
from torch import nn

from isoshard.runtime.wrapping import wrap


@pytest.mark.parametrize("traceable", [False, True])
def test_a_method_of_a_freed_model_says_so(traceable):
    def converted():
        model = nn.Linear(2, 2)
        wrap(model, lambda module, call, x: call(x), traceable=traceable)
        return model

    assert converted()(torch.ones(2)).shape == (2,)
    forward = converted().forward
    with pytest.raises(ReferenceError, match=r"`forward` was called on .* freed.* in a variable"):
        forward(torch.ones(2))
