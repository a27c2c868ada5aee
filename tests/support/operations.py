"""Every function that torch lists for tensors, applied to sharded ones and to plain ones."""

import contextlib
import copy
import re
import warnings

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import isoshard
from isoshard.runtime import marks

# About memory, autograd's records or the class, so they rightly differ; or their result is unset.
NOT_VALUES = re.compile(
    r"""__(array_wrap|deepcopy|dir|dlpack\w*|format|hash|reduce_ex|repr|setstate|cuda\w+)__|_\w*[^_]
    |(const_)?data_ptr|\w*storage\w*|is_(set_to|shared|pinned|leaf)|(new_)?empty\w*|new|resize\w*
    |share_memory_|pin_memory|as_subclass|register_\w+|retains?_grad|backward|grad\w*|requires_grad_
    |detach_|names|volatile|output_nr|fbgemm\w+|quantized_\w+|choose_qparams\w+|module_load|set_
    |slice_inverse""",
    re.VERBOSE,
)
# x, y and z are sharded; w is whole; m is a sharded mask; i has indices.
RECIPES = """x|x,y|x,0|x,1|x,-1,True|x,0.5|x,2|x,w|w,x|x,y,z|x,y,0.5|x,m|x,m,0.5|m,x,y|m|x,i|x,i,0.5
    |x,0,i|x,0,i,0.5|x,0,i,y[:3]|x,0,1|x,0,1,2|x,(-1,)|x,(1,0)|x,0.25,0.5|x,torch.float64|[x,y]
    |[x,y],0.5|[x,y],[z,w]|[x],[y],[z]|x,y.T|x[:3],|x.flatten(),|x.flatten(),y.flatten()"""
KINDS = "weights", "tracked weights", "gradients", "state"
ISOSHARD_ERROR = re.compile(r"sharded|isoshard")


def functions():
    listed = list(torch.overrides.get_testing_overrides())
    listed += [getattr(torch, name) for name in dir(torch) if name.startswith("_foreach_")]
    listed += [getattr(nn.init, name) for name in dir(nn.init) if re.fullmatch(r"[a-z]\w+_", name)]
    listed += [torch.randn_like, torch.rand_like, Tensor.normal_, Tensor.uniform_]
    named = {(name_of(func), getattr(func, "__module__", None) or ""): func for func in listed}
    wanted = (
        key for key in sorted(named) if "foreach" in key[0] or not NOT_VALUES.fullmatch(key[0])
    )
    return [named[key] for key in wanted if not key[1].startswith("torch.distributed")]


def public_foreach(name):
    """A function of `torch.foreach`, or a stand-in where torch lacks that module."""
    if hasattr(torch, "foreach"):
        return getattr(torch.foreach, name)

    def function(tensors, *args):
        if torch.overrides.has_torch_function(tensors):
            return torch.overrides.handle_torch_function(function, tensors, tensors, *args)
        return getattr(torch, f"_foreach_{name}")(tensors, *args)

    function.__name__, function.__module__ = name, "torch.foreach"
    return function


def name_of(func):
    return getattr(func.__self__, "__name__", "") if func.__name__ == "__get__" else func.__name__


class Subjects:
    """Three weights of a trained model, their gradients, and their optimizer state."""

    def __init__(self, shape, convert=isoshard.shard):
        generator = torch.Generator("cpu").manual_seed(0)
        self.values = torch.rand(4, *shape, generator=generator, device="cpu").to(isoshard.init())
        plain = _Weights(self.values[:3])
        self.kinds = [_kinds(each) for each in (convert(copy.deepcopy(plain)), plain)]

    def operands(self, side, kind):
        x, y, z = tensors = self.kinds[side][kind]
        for tensor, values in zip(tensors, self.values, strict=False):
            if isinstance(tensor, DTensor):
                _local(tensor).copy_(_rows(values, tensor))
            else:
                tensor.data = values.clone()
        w, i = self.values[3].clone(), torch.tensor([3, 0, 2]) % len(x)
        return {"x": x, "y": y, "z": z, "w": w, "i": i, "m": x > 0.5, "torch": torch}


def differences(subjects, func, kind, *, most=99):
    """Yield None for each call that agrees or is refused, and a description for any other."""
    for recipe in re.sub(r"\s", "", RECIPES).split("|"):
        try:
            expected = _outcome(subjects, 1, func, kind, recipe)
        except Exception:  # the function doesn't take such arguments
            continue
        what = f"{name_of(func)}({recipe}) on {kind}"
        try:
            found = _outcome(subjects, 0, func, kind, recipe)
            _assert_same(found, expected)
            yield None
        except Exception as error:
            ours = isinstance(error, RuntimeError) and ISOSHARD_ERROR.search(str(error))
            yield f"refused: {what}: {error}" if ours else f"{what}: {error!r:.300}"
        if not (most := most - 1):
            return


def _outcome(subjects, side, func, kind, recipe):
    """The result, and the operands afterwards."""
    tracking = contextlib.nullcontext() if kind == "tracked weights" else torch.no_grad()
    with warnings.catch_warnings(), tracking:
        warnings.simplefilter("ignore")
        operands = subjects.operands(side, kind)
        args = eval(f"[{recipe}]", operands)
        torch.manual_seed(1)
        result = func(*args)
        return _listed([result, *(operands[name] for name in "xyzw" if name in recipe)])


def _listed(value):
    if isinstance(value, tuple | list) or hasattr(value, "__next__"):
        return [leaf for each in value for leaf in _listed(each)]
    if isinstance(value, Tensor) and value.is_mkldnn:  # which assert_close does not take
        return [value.detach().to_dense()]
    if isinstance(value, np.ndarray):
        return [torch.tensor(value)]
    return [value.detach() if isinstance(value, Tensor) else value]


def _assert_same(found, expected):
    """Each rank compares the part that it holds, which is far quicker than gathering."""
    for mine, whole in zip(found, expected, strict=True):
        if isinstance(mine, DTensor):
            assert mine.shape == whole.shape
            mine, whole = _local(mine), _rows(whole, mine)
        if isinstance(whole, Tensor | float | complex):
            torch.testing.assert_close(mine, whole, equal_nan=True)
        else:
            assert mine == whole


class _Weights(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*each.T.shape, bias=False) for each in values)
        for layer, each in zip(self.layers, values, strict=True):
            layer.weight = nn.Parameter(each.clone())

    def forward(self):
        inputs = torch.ones(self.layers[0].in_features, device=isoshard.init())
        return sum(layer(inputs).square().sum() for layer in self.layers)


def _kinds(model):
    optimizer, weights = torch.optim.AdamW(model.parameters()), list(model.parameters())
    model().backward()
    optimizer.step()
    return {
        "model": model,
        "weights": weights,
        "tracked weights": weights,
        "gradients": [weight.grad for weight in weights],
        "state": [optimizer.state[weight]["exp_avg"] for weight in weights],
    }


def _local(tensor):
    with torch.no_grad():
        return tensor.to_local().detach()


def _rows(whole, like):
    return marks.cut_out(whole, marks.part_of(like))
