"""The one save that may be running behind the training loop."""

import concurrent.futures
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

_running: list[Future[None]] = []


def start(work: Callable[[], None], name: str) -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # one rank can't cancel what the others wait for

    def run() -> None:
        try:
            work()
        except BaseException as error:
            # Nobody may ever look at the future.
            logging.getLogger("isoshard").error("%s failed: %s", name, error)
            future.set_exception(error)
        else:
            future.set_result(None)

    # Not a daemon: Python waits for it before it exits.
    threading.Thread(target=run, name=name, daemon=False).start()
    _running.append(future)
    return future


def wait() -> None:
    """Keeps saves in order, and only one captured copy in memory."""
    concurrent.futures.wait(_running)
    _running.clear()
