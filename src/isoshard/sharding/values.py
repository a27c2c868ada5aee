"""Giving all ranks each other's values, such as losses, without waiting for the device."""

from typing import TypeVar

import torch
from torch import Tensor

from isoshard.layout import cuts
from isoshard.parallel.pipeline.line import Form, put_together, take_apart
from isoshard.runtime import internals
from isoshard.transport import Transport, watchdog

T = TypeVar("T")
# A tensor that is pickled, or else its form and the place of its bytes in the sender's row.
_Entry = Tensor | tuple[Form, slice]


def gather_values(transport: Transport, value: T) -> list[T]:
    """Every rank's value, in rank order. Collective.

    Pickling an accelerator's tensor would wait for its values. So only its shape is pickled, and
    its bytes go from device to device.
    """
    device = transport.device
    if transport.size == 1:
        return [value]
    if not watchdog.runs_ahead(device):
        return transport.group.gather(value)
    skeleton, tensors = take_apart(value)
    entries: list[_Entry] = []
    sent, length = [], 0
    for tensor in tensors:
        if tensor.device != device:
            entries.append(tensor)
        elif not _is_plain(tensor):
            entries.append(tensor.cpu())
        else:
            dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
            span = slice(length, length + dense.nbytes)
            entries.append((Form.of(dense), span))
            sent.append((dense, span))
            length = span.stop
    shares = transport.group.gather((skeleton, entries, length))
    longest = cuts.round_up(max(length for _, _, length in shares), cuts.ALIGNMENT)
    table = torch.empty(transport.size, longest, dtype=torch.uint8, device=device)
    for tensor, span in sent:
        table[transport.index, span] = internals.as_bytes(tensor)
    if longest:
        transport.gather([table.view(-1)], [table[transport.index]]).wait()
    return [
        put_together(skeleton, [_arrived(entry, row) for entry in entries])
        for (skeleton, entries, _), row in zip(shares, table, strict=True)
    ]


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested
    return dense and (type(tensor) is Tensor or internals.faking())


def _arrived(entry: _Entry, row: Tensor) -> Tensor:
    if isinstance(entry, Tensor):
        return entry
    form, span = entry
    tensor = form.empty(row.device)
    internals.as_bytes(tensor).copy_(row[span])
    return tensor
