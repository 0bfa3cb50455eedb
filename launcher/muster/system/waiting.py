"""Waits in asyncio: for a blocking call, for a while, and for several things at once."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    """Unlike asyncio.to_thread, this never holds up our exit for a call that does not return."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def deliver(setter: Callable[[Any], None], value: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if future.done() else setter(value))

    def call() -> None:
        try:
            deliver(future.set_result, function(*arguments))
        except Exception as error:
            deliver(future.set_exception, error)

    threading.Thread(target=call, daemon=True).start()
    return future


async def within(seconds: float, waited_for: "asyncio.Future[T]", default: T) -> T:
    done, _ = await asyncio.wait([waited_for], timeout=seconds)
    return waited_for.result() if done else default


async def together(*work: Coroutine[Any, Any, None]) -> None:
    """The first error, or our own cancellation, cancels the rest."""
    tasks = list(map(asyncio.create_task, work))
    try:
        # Not gather, whose own cancelling would come on top of ours, and cut their clean-up short.
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))[0]:
            task.result()
    finally:
        await cancel(*tasks)


async def cancel(*tasks: "asyncio.Task[Any]") -> None:
    """Returns when they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
