"""Run a function on local ranks."""

import math
import pickle
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle

from isoshard.launch import pickling
from isoshard.launch.failure import Failure
from isoshard.launch.forkserver import Link
from isoshard.launch.launcher import Launcher, Rank, end, save_work
from isoshard.launch.supervisor import Done, Started, Supervisor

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
        grace: The seconds that ranks get to exit, once they have returned or after a SIGTERM.
            That signal goes to the ranks first, and reaches this process when they have ended.

    Raises:
        RankError: A rank raised, died or ran out of time. The others have been ended.
    """
    if not callable(fn):
        raise TypeError(f"spawn takes a function and then a rank count; got {fn!r} first.")
    check_count("ranks", ranks, MAX_RANKS)
    if threads is not None:
        check_count("threads", threads)
    seconds = None if timeout is None else check_seconds("timeout", timeout)
    grace = check_seconds("grace", grace)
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
        store, port = stack.enter_context(rendezvous.private_store(launcher.folder))
        threads = threads or rendezvous.default_threads()
        world = rendezvous.World(ranks, store, port, kind, threads, timeout=seconds)
        started: list[Rank] = []
        stack.callback(end, started)
        for number in range(ranks):
            started.append(launcher.start(number, partial(_run, world, number, process_group)))
        for rank in started:
            rank.send(work)
        supervisor = Supervisor(started, seconds)
        with _sigterm_deferred(partial(supervisor.stop, signal.SIGTERM, grace)):
            failed = supervisor.run()
            end(started, grace if failed is None else 1)
    if failed:
        with suppress(Exception):  # The blamed rank's own exception, if it survives pickling.
            failed.__cause__ = pickle.loads(supervisor.results[failed.failures[0].rank])
        raise failed
    return [pickle.loads(supervisor.results[number]) for number in range(ranks)]


def check_count(name: str, value: object, most: float = math.inf) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not 1 <= value <= most:
        allowed = "at least 1" if most == math.inf else f"between 1 and {most}"
        raise ValueError(f"{name} must be {allowed}, not {value}.")


def check_seconds(name: str, value: object) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or isinstance(seconds, bool):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not 0 < seconds <= 1e8:
        raise ValueError(f"{name} must be positive and at most 1e8 seconds, not {seconds:g}.")
    return seconds


@contextmanager
def _sigterm_deferred(forward: Callable[[], None]) -> Iterator[None]:
    """Call `forward` on SIGTERM, and deliver the signal as usual after the block."""
    previous = signal.getsignal(signal.SIGTERM)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or previous is None or previous == signal.SIG_IGN:
        yield
        return
    received = []

    def handle(signum: int, _: object) -> None:
        received.append(signum)
        forward()

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if received:
            signal.raise_signal(signal.SIGTERM)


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
