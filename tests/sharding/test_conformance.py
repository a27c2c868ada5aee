"""torch's functions give the one-process value on every placement, or raise in our words."""

import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import operations
from support.parallel import slice_of
from torch import nn

import isoshard
from isoshard.parallel.collectives import split_between

# Bad indices would end an accelerator's process.
pytestmark = pytest.mark.ranks(2, device="cpu")


def sharded(stage=3, **axes):
    return lambda model: isoshard.shard(model, stage=stage, mesh=isoshard.mesh(**axes))


def sliced(style, *, stage=None, slices=None, **axes):
    def convert(model):
        mesh = isoshard.mesh(**axes)
        isoshard.tensor_parallel(model, mesh=mesh, plan={"layers.*": style}, slices=slices)
        return model if stage is None else isoshard.shard(model, stage=stage)

    return convert


def by_sections(*sections):
    """Cuts that a plan makes only inside a region, or only `mark_sharded` makes."""

    def convert(model):
        split = split_between(tuple(range(dist.get_world_size())), 0, sections)
        for layer in model.layers:
            layer.weight = slice_of(layer.weight, split)
        return model

    return convert


COLUMNS, ROWS = "rowwise_split_input", "colwise_gather_output"
# The rank count, the tensors' shape, and their conversion.
PLACEMENTS = {
    "replicated": (2, (4, 4), sharded(stage=0)),
    "rows": (2, (4, 4), sharded()),
    "rows, and a rank with none": (3, (4, 4), sharded()),
    "fewer rows than ranks": (3, (2, 2), sharded()),
    "rows and replicas": (4, (4, 4), sharded(replicate=2)),
    "uneven slices of rows": (2, (5, 5), sliced(ROWS, tensor=2)),
    "uneven slices of columns": (3, (4, 4), sliced(COLUMNS, tensor=3)),
    "strips": (2, (4, 4), sliced(COLUMNS, tensor=2, slices=4)),
    "fused slices": (2, (6, 6), by_sections([2, 1], [1, 2])),
    "an empty slice": (2, (4, 4), by_sections([0, 4])),
    "replicated slices": (4, (4, 4), sliced(ROWS, tensor=2, stage=0)),
    "rows of slices of columns": (4, (5, 5), sliced(COLUMNS, tensor=2, stage=3)),
    "fewer rows in a slice than ranks": (4, (3, 3), sliced(ROWS, tensor=2, stage=3)),
}
on_each_placement = pytest.mark.parametrize(
    "placement",
    [pytest.param(name, marks=pytest.mark.ranks(row[0])) for name, row in PLACEMENTS.items()],
)
# Each placement takes another sample of the functions. With 1, each takes them all.
STEP = 39


def subjects_of(placement):
    return operations.Subjects(*PLACEMENTS[placement][1:])


@on_each_placement
def test_torchs_functions(placement):
    subjects, start = subjects_of(placement), 3 * list(PLACEMENTS).index(placement) % STEP
    always = [torch.max, torch.mean, torch.norm, torch.where, torch.t, torch.Tensor.view]
    outcomes = [
        outcome
        for index, func in enumerate([*always, *operations.functions()[start::STEP]])
        if operations.name_of(func) != "linalg_lstsq"  # its rounding varies from call to call
        for outcome in operations.differences(subjects, func, operations.KINDS[index % 4], most=2)
    ]
    assert [each for each in outcomes if each and not each.startswith("refused")] == []
    assert outcomes.count(None) > 0.8 * len(outcomes) > 30
    check_code_that_goes_by_the_shape(subjects)
    check_that_a_slice_is_saved_whole_or_refused(subjects)


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def into_a_buffer(tensor):
    buffer = torch.zeros(2, *tensor.shape)
    buffer[1] = tensor
    return buffer


def initialized(tensor):
    torch.manual_seed(1)
    return nn.init.orthogonal_(tensor.clone()) + nn.init.kaiming_normal_(tensor.clone())


def check_code_that_goes_by_the_shape(subjects):
    uses = [
        lambda w: w.sum() / w.numel() + len(w),
        lambda w: w[w.size(0) // 2 :],
        lambda w: w.flatten()[1:3],
        into_a_buffer,
        initialized,
    ]
    for use in uses:
        found, expected = (use(subjects.operands(side, "gradients")["x"]) for side in (0, 1))
        torch.testing.assert_close(torch.tensor(found.tolist()), expected)


def check_that_a_slice_is_saved_whole_or_refused(subjects):
    mine, expected = (subjects.operands(side, "gradients")["x"] for side in (0, 1))
    if "Sliced" not in repr(mine):
        assert torch.equal(saved(mine).full_tensor(), expected)
    elif mine.device_mesh.size() > 1:
        with pytest.raises(TypeError, match=r"isoshard\.full_state_dict"):
            saved(mine)
    else:
        assert type(whole := saved(mine)) is torch.Tensor
        assert torch.equal(whole, expected)


@pytest.mark.parametrize("name", ["add_", "mul", "norm", "max", "zero_"])
@pytest.mark.parametrize("placement", ["rows", "uneven slices of rows"])
def test_public_foreach_functions_are_not_taken_for_their_namesakes(name, placement):
    func = operations.public_foreach(name)
    assert set(operations.differences(subjects_of(placement), func, "gradients")) == {None}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("placement", ["rows", "uneven slices of rows"])
def test_constructors_which_never_ask_the_class(placement):
    subjects = subjects_of(placement)
    double = partial(torch.as_tensor, dtype=torch.float64)
    copied = partial(torch.asarray, copy=True)
    for make in torch.tensor, double, copied, torch.Tensor, torch.ones(1).new_tensor:
        found, expected = (make(subjects.operands(side, "gradients")["x"]) for side in (0, 1))
        assert found.sum().item() == pytest.approx(expected.sum().item())
        assert found.tolist() == expected.tolist()
