"""Named deadlines for a state machine that has no clock, the alarm that wakes it, and another host's clock."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Timers(dict[T, float], Generic[T]):
    """When each timer is due."""

    @property
    def earliest(self) -> float:
        return min(self.values(), default=math.inf)

    def cancel(self, *timers: T) -> None:
        for timer in timers:
            self.pop(timer, None)

    def due(self, now: float) -> Iterator[T]:
        """Takes them off one by one, earliest first. Meanwhile others may be set or cancelled."""
        while self.earliest <= now:
            timer = min(self, key=self.__getitem__)
            del self[timer]
            yield timer


class Alarm:
    """Calls `ring` at the earliest of the deadlines that it has been set to since it last rang."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._handle: asyncio.TimerHandle | None = None

    def set(self, deadline: float) -> None:
        if deadline < (self._handle.when() if self._handle else math.inf):
            self.cancel()
            self._handle = asyncio.get_running_loop().call_at(deadline, self._on_time)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
            self._handle = None

    def _on_time(self) -> None:
        self._handle = None
        self._ring()


class ClockOffset:
    """How far another host's clock is ahead of ours. As in NTP, the quickest of the latest exchanges says it best."""

    def __init__(self) -> None:
        self._measured: deque[tuple[float, float]] = deque(maxlen=16)

    @property
    def offset(self) -> float:
        return min(self._measured, default=(0.0, 0.0))[1]

    def measure(self, ahead_on_arrival: float, round_trip: float) -> None:
        self._measured.append((round_trip, ahead_on_arrival + round_trip / 2))
