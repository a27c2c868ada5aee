"""Private or version-dependent names of `torch.distributed`, each with its reason."""

import ctypes
import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from isoshard.runtime.internals import faking


def _launcher(single: str, many: str) -> Callable[..., dist.Work]:
    """Starts a collective on each pair of tensors, all of one dtype, in one launch."""

    def launch(outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, group: Any) -> dist.Work:
        # The coalesced forms have no fake kernels, and fake tensors no values to move.
        if len(inputs) == 1 or faking():
            return getattr(dist, single)(outputs[0], inputs[0], group=group, async_op=True)
        return getattr(group, many)(outputs, inputs)

    return launch


if hasattr(dist, "all_gather_single"):  # torch 2.13 renamed these and deprecated the old names
    all_gather = _launcher("all_gather_single", "all_gather_single_coalesced")
    reduce_scatter = _launcher("reduce_scatter_single", "reduce_scatter_single_coalesced")
else:
    all_gather = _launcher("all_gather_into_tensor", "allgather_into_tensor_coalesced")
    reduce_scatter = _launcher("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced")


def all_to_all(outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, group: Any) -> list[Any]:
    """Starts one on each pair of tensors. A backend that coalesces makes them one launch."""
    device = inputs[0].device
    coalesces = len(inputs) > 1 and not faking() and group._get_backend(device).supports_coalescing
    if coalesces:
        group._start_coalescing(device)
    works = [
        dist.all_to_all_single(output, source, group=group, async_op=True)
        for output, source in zip(outputs, inputs, strict=True)
    ]
    return [group._end_coalescing(device)] if coalesces else works


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta | None:
    """The timeout that the group was made with, where its backend tells."""
    if torch.device(device.type) not in group._device_types:
        return None
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)


def extend_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Let the group's later transfers wait at least this long, where its backends can be told."""
    for device in group._device_types:
        if (present := group_timeout(group, device)) is not None and present < timeout:
            with suppress(AttributeError):
                cast(Any, group._get_backend(device))._set_default_timeout(timeout)


def root_store(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def store_host() -> str:
    """Where the default group's store is served, or "" if it is not on the network."""
    return getattr(root_store(default_store()), "host", "")


def substitute_store(for_port: Callable[[int], dist.Store | None]) -> None:
    """Ask `for_port` before "env://" or "tcp://" opens a TCPStore. Schemes can't be replaced."""
    module: Any = sys.modules["torch.distributed.rendezvous"]
    original = inspect.unwrap(module._create_c10d_store)

    @functools.wraps(original)
    def create(hostname: str, port: int, *args: Any, **kwargs: Any) -> dist.Store:
        return for_port(port) or original(hostname, port, *args, **kwargs)

    module._create_c10d_store = create


def new_group(
    name: str, ranks: Sequence[int], backend: str, store: dist.Store, timeout: timedelta
) -> dist.ProcessGroup:
    """Make a group that only its members call for.

    `dist.new_group` either needs every rank of the job, or names the group after the number of
    groups that this rank is in, and then hangs if the user's own subgroups make that differ.
    """
    world = distributed_c10d._get_default_group()
    # Under a default group that is bound to a device, torch would split the new communicator off
    # that group's, which all ranks of the job must do together.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = distributed_c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            list(ranks),
            dist.Backend(backend),
            store,
            cast(Any, name),
            timeout=timeout,
        )
    finally:
        world.bound_device_id = bound
    distributed_c10d._world.pg_group_ranks[group] = {
        rank: index for index, rank in enumerate(ranks)
    }
    return group


def all_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_names)


def gloo_device(address: str) -> Any:
    """Gloo's listener: on the user's chosen interface, else `address`, else the host's name."""
    gloo: Any = dist.ProcessGroupGloo
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        return gloo.create_device(interface=interface, lazy_init=False)
    if address:
        return gloo.create_device(hostname=address, lazy_init=False)
    return gloo.create_default_device(lazy_init=False)


def gloo_pair(store: dist.Store, rank: int, device: Any, timeout: timedelta) -> Any:
    """A Gloo group of two on `device`, which only its private options can choose."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return gloo(store, rank, 2, options)


def abort(group: dist.ProcessGroup) -> None:
    """End the group's transfers. Unlike `_abort_process_group`, this leaves it registered."""
    group.abort()
    for backend in map(group._get_backend, group._device_types):
        if isinstance(backend, dist.ProcessGroupGloo):
            abort_gloo(backend)


def abandon(groups: Sequence[dist.ProcessGroup]) -> None:
    """Keep `destroy_process_group` and the exit from waiting for these aborted groups' threads.

    After an error in a user's group, NCCL's watchdog thread sleeps for a minute and then ends the
    process with SIGABRT. Both `shutdown` and the destructor join it, so neither may run.
    """
    kind: Any = dist.ProcessGroup
    shutdown = kind.shutdown
    kind.shutdown = lambda group: None if group in groups else shutdown(group)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(groups))


def abort_gloo(backend: Any) -> None:
    """Gloo's `abort` does nothing, but a receive that times out fails all pending transfers."""
    for peer in set(range(backend.size())) - {backend.rank()}:
        with suppress(RuntimeError):
            nothing = torch.empty(1, device="cpu")
            backend.recv([nothing], peer, 2**31 - 1).wait(timedelta(milliseconds=1))


def takes_host_tensors(group: dist.ProcessGroup) -> bool:
    return torch.device("cpu") in group._device_types


def has_lost_connection(group: dist.ProcessGroup) -> bool:
    """Whether a backend's own thread has seen a transfer fail, where the backend tells."""
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):
            if cast(Any, group._get_backend(device)).get_error().name == "COMM_ERROR":
                return True
    return False


def registered_name(group: dist.ProcessGroup) -> str | None:
    """None for a group that `torch.distributed` did not make."""
    return distributed_c10d._world.pg_names.get(group)


# The methods of ProcessGroup through which `torch.distributed` launches, in any version.
COLLECTIVE_METHODS = """
    allreduce allreduce_coalesced barrier broadcast gather reduce scatter allgather _allgather_base
    allgather_coalesced allgather_into_tensor_coalesced all_gather_single
    all_gather_single_coalesced reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced
    reduce_scatter_single reduce_scatter_single_coalesced alltoall alltoall_base all_to_all_single
""".split()  # noqa: SIM905


def before_functional_collectives(notify: Callable[[dist.ProcessGroup, str], None]) -> object:
    """Call `notify(group, name)` before each collective of DTensor or of compiled code.

    Those launch from C++. Every call passes the dispatch key BackendSelect, which they don't use.
    The hook lasts while the result lives.
    """
    library, keys = torch.library.Library("_c10d_functional", "IMPL"), torch._C.DispatchKey

    def kernel(op: Any, keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not keyset.has(keys.Meta):  # a compiler's trace
            if isinstance(group := args[-1], str):
                group = distributed_c10d._resolve_process_group(cast(Any, group))
            notify(group, op.__name__)
        return op.redispatch(keyset.remove(keys.BackendSelect), *args, **kwargs)

    for name in torch._C._dispatch_get_all_op_names():
        space, _, short = name.partition("::")
        if space == library.ns and short.startswith(("all_", "reduce_scatter", "broadcast")):
            op = getattr(torch.ops._c10d_functional, short).default
            library.impl(op, functools.partial(kernel, op), "BackendSelect", with_keyset=True)
    return library


def forget_meshes() -> None:
    """Clear what DTensor remembers of meshes, after their process groups were destroyed.

    Its caches are keyed by a mesh's shape, so they would answer a new mesh with the old one.
    """
    from torch.distributed.tensor import _random, _redistribute, debug

    debug._clear_sharding_prop_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _random._rng_tracker = None
    # Other caches keep old meshes for good. Through them a group would keep its threads, which
    # wake a hundred times a second.
    for mesh in (each for each in gc.get_objects() if type(each) is DeviceMesh):
        getattr(mesh, "_pg_registry", {}).clear()


@contextmanager
def on_default_group_use(notify: Callable[[], object]) -> Iterator[None]:
    """Call `notify` whenever torch looks up the default process group. It has no hook for this."""
    look_up = distributed_c10d._get_default_group

    def watched() -> dist.ProcessGroup:
        notify()
        return look_up()

    distributed_c10d._get_default_group = watched
    try:
        yield
    finally:
        distributed_c10d._get_default_group = look_up
