"""Run a function on local ranks."""

import math
import pickle
import secrets
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle

from isoshard.launch import pickling
from isoshard.launch.failure import Failure
from isoshard.launch.forkserver import STOP_SIGNALS, Link
from isoshard.launch.launcher import Launcher, Rank, end, save_work
from isoshard.launch.restarts import SILENCE_SECONDS, Restarts, remove_claimed
from isoshard.launch.supervisor import Done, Started, Supervisor
from isoshard.layout.spec import Layout

if TYPE_CHECKING:
    import torch

    from isoshard.launch.rendezvous import World

T = TypeVar("T")

MAX_RANKS = 256
_LINGER_SECONDS = 5.0


def spawn(
    fn: Callable[..., T],
    ranks: int,
    *args: Any,
    timeout: timedelta | float | None = None,
    threads: int | None = None,
    device: "str | torch.device | None" = None,
    process_group: bool = True,
    grace: float = 30.0,
    max_restarts: int = 0,
    layout: Layout | None = None,
    max_silence: float = SILENCE_SECONDS,
) -> list[T]:
    """Run `fn(*args)` on `ranks` new processes of this host, and return each one's result.

    The ranks have torchrun's variables and a default process group. `fn`, `args` and the results
    travel by value, so lambdas and closures work and a script needs no main guard. No process
    outlives the call.

    Args:
        timeout: The seconds that `fn` may take, not counting start-up. No limit by default.
        threads: Threads per rank. Defaults to OMP_NUM_THREADS, or 1.
        device: A device type such as "cpu". Defaults to the accelerator, if each rank can have one.
            Naming the accelerator lets ranks share devices. CPU ranks see no accelerator.
        process_group: False leaves `init_process_group` to `fn`.
        grace: The seconds that ranks get to exit, once they have returned or after a SIGTERM or
            SIGUSR1. Those go to the ranks first, and reach this process when they have ended.
        max_restarts: How often to call `fn` again, on new and perhaps fewer ranks, after a fault
            that need not repeat. `timeout` applies to each call.
        layout: What `fn` passes through `Layout.refit`. A restart has a rank count that suits it.
        max_silence: The seconds that a rank may stay stopped before a restart replaces it.

    Raises:
        RankError: A rank raised, died or ran out of time. The others have been ended.
    """
    if not callable(fn):
        raise TypeError(f"spawn takes a function and then a rank count; got {fn!r} first.")
    check_count("ranks", ranks, MAX_RANKS)
    if threads is not None:
        check_count("threads", threads)
    seconds = None if timeout is None else check_seconds("timeout", timeout)
    grace, max_silence = check_seconds("grace", grace), check_seconds("max_silence", max_silence)
    check_count("max_restarts", max_restarts, least=0)
    restarts = Restarts(ranks, max_restarts, layout or Layout())
    with Launcher.current() as launcher, ExitStack() as stack:
        try:
            work = pickling.dumps((fn, args), launcher.by_value)
        except Exception as error:
            raise TypeError(
                f"The function or its arguments cannot be sent to the ranks: {error}. "
                "Create that object inside the function."
            ) from error
        launcher.warm_up()  # Before torch is imported here, so that the two imports overlap.
        from isoshard.launch import rendezvous

        kind = launcher.device_type(device, ranks)
        threads = threads or rendezvous.default_threads()
        supervisor: Supervisor | None = None

        def forward(signum: int) -> None:
            if supervisor is not None:
                supervisor.stop(signum, grace)

        def free_snapshots(kind: object, *_: object) -> None:
            """Unless a signal came, perhaps before the ranks could save: a resume needs them."""
            if not received and kind is not KeyboardInterrupt:
                remove_claimed(Path(folder))

        received = stack.enter_context(_stop_signals_deferred(forward))
        folder, silence = "", None
        if max_restarts:
            folder, silence = tempfile.mkdtemp(dir=launcher.folder), max_silence
            stack.push(free_snapshots)
        settings: Any = {"device": kind, "threads": threads, "timeout": seconds}
        while True:
            launcher.warm_up()  # The server may be what was lost.
            slots = restarts.slots
            with rendezvous.private_store(launcher.folder) as store:
                world = rendezvous.World(
                    len(slots), *store, slots=slots, job_folder=folder, **settings
                )
                with _started(launcher, world, process_group, work) as started:
                    supervisor = Supervisor(started, seconds, silence)
                    for signum in received:
                        forward(signum)
                    failed = supervisor.run()
                    end(started, min(grace, silence or grace) if failed is None else 1)
            if failed is None or received or not restarts.after(failed):
                break
    if failed:
        with suppress(Exception):  # The blamed rank's own exception, if it survives pickling.
            failed.__cause__ = pickle.loads(supervisor.results[failed.failures[0].rank])
        raise failed
    return [pickle.loads(supervisor.results[number]) for number in range(len(slots))]


def check_count(name: str, value: object, most: float = math.inf, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not least <= value <= most:
        allowed = f"at least {least}" if most == math.inf else f"between {least} and {most}"
        raise ValueError(f"{name} must be {allowed}, not {value}.")


def check_seconds(name: str, value: object) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or isinstance(seconds, bool):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not 0 < seconds <= 1e8:
        raise ValueError(f"{name} must be positive and at most 1e8 seconds, not {seconds:g}.")
    return seconds


@contextmanager
def _started(
    launcher: Launcher, world: "World", process_group: bool, work: bytes
) -> Iterator[list[Rank]]:
    ranks: list[Rank] = []
    try:
        for number in range(world.size):
            ranks.append(launcher.start(number, partial(_run, world, number, process_group)))
        for rank in ranks:
            rank.send(work)
        yield ranks
    finally:
        end(ranks)


@contextmanager
def _stop_signals_deferred(forward: Callable[[int], None]) -> Iterator[list[int]]:
    """Note and `forward` the signals that stop a job, and deliver them as usual after the block."""
    received: list[int] = []

    def handle(signum: int, _: object) -> None:
        received.append(signum)
        forward(signum)

    def deliver() -> None:
        for signum in received:
            signal.raise_signal(signum)

    with ExitStack() as stack:
        stack.callback(deliver)
        if threading.current_thread() is threading.main_thread():
            for signum in STOP_SIGNALS:
                if signal.getsignal(signum) not in (None, signal.SIG_IGN):
                    stack.callback(signal.signal, signum, signal.signal(signum, handle))
        yield received


def _run(world: "World", rank: int, process_group: bool, link: Link) -> None:
    """The life of one rank."""
    from isoshard.launch.rendezvous import seed_all

    try:
        world.enter(rank)
        seed_all(secrets.randbits(63))  # Forks would all draw the same numbers.
        fn, args = pickle.loads(link.channel.recv())
        if process_group:
            world.join()
        link.channel.send(Started())
        done = Done(_pack(_call(fn, args)), _LINGER_SECONDS)
    except BaseException as error:
        link.channel.send(Failure.from_exception(rank, error))
        done = Done(None, linger=0)
        with suppress(Exception):
            done = Done(cloudpickle.dumps(error), linger=0)
    save_work()
    with suppress(EOFError, OSError):
        link.channel.send(done)
        link.channel.recv()


def _call(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return fn(*args)
    except SystemExit as request:
        if request.code not in (0, None):
            raise
        return None


def _pack(result: object) -> bytes:
    try:
        return cloudpickle.dumps(result)
    except Exception as error:
        raise TypeError(
            f"The function's result cannot be sent back: {error}. Return tensors or plain data."
        ) from None
