"""Turning off dropout, whose masks depend on how a batch is divided."""

import functools
from typing import Any

import torch
import wrapt

from isoshard.parity.substitutes.calls import Tell
from isoshard.runtime import internals

# Operators, with the name of their rate. Modules and functions all come down to these.
_RATES = {
    "p": """dropout dropout_ feature_dropout feature_dropout_ alpha_dropout alpha_dropout_
        feature_alpha_dropout feature_alpha_dropout_""",
    "dropout_p": "scaled_dot_product_attention",
    "dropout": """lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data
        rnn_relu.input rnn_relu.data""",
}


def disable_dropout(tell: Tell, device: str) -> object:
    """It stays off while the result lives."""
    library, key = torch.library.Library("aten", "IMPL"), f"Autograd{device.upper()}"

    def kernel(op: Any, names: list[str], rate: str, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get(rate) and given.get("train", True):
            tell("dropout was off")
            given[rate] = 0.0
        return internals.call_composite(op, **given)

    for rate, operators in _RATES.items():
        for name, _, overload in (each.partition(".") for each in operators.split()):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(op, functools.partial(kernel, op, internals.argument_names(op), rate), key)
    return library


def run_eagerly(tell: Tell) -> None:
    """Compiled code would skip the check's hooks, and cache kernels that have no dropout."""

    def compile(_: object, __: object, args: Any, kwargs: Any) -> Any:
        tell("torch.compile ran eagerly")
        return original(*args, **kwargs)

    original = torch.compile
    wrapt.wrap_function_wrapper(torch, "compile", compile)
    torch.compiler.set_stance("force_eager")
