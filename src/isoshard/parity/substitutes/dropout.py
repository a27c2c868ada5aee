"""Turning off dropout, whose masks depend on how a batch is divided."""

import functools
from typing import Any

import torch

from isoshard.parity.substitutes.calls import Tell, edit_arguments
from isoshard.runtime import internals

# Operators, with the name of their rate. Modules and functions all come down to these.
_RATES = {
    "p": """dropout dropout_ feature_dropout feature_dropout_ alpha_dropout alpha_dropout_
        feature_alpha_dropout feature_alpha_dropout_""",
    "dropout_p": "scaled_dot_product_attention",
    "dropout": """lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data
        rnn_relu.input rnn_relu.data""",
}
_libraries: list[object] = []  # Kernels are in force while their library lives.


def disable_dropout(tell: Tell, device: str) -> None:
    # Compiled code would skip the check's hooks, and cache kernels that have no dropout.
    edit_arguments(torch, "compile", lambda _: tell("torch.compile ran eagerly"))
    torch.compiler.set_stance("force_eager")
    library, key = torch.library.Library("aten", "IMPL"), f"Autograd{device.upper()}"
    _libraries.append(library)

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
