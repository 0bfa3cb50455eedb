"""What the ranks' output says of their progress."""

import re
import time


class Progress:
    """Without a `pattern`, that of --progress, all output counts."""

    def __init__(self, pattern: str | None) -> None:
        self.pattern = re.compile(pattern) if pattern is not None else None
        self.began = time.monotonic()
        self.seen_at: dict[int, float] = {}  # by rank
        self.steps: dict[int, int] = {}
        self.step: int | None = None  # the latest of any rank
        self._is_news = False

    def see(self, rank: int, output: bytes) -> None:
        if self.pattern:
            # Colours stand between a word and its number, and a progress bar ends its lines with a carriage return.
            lines = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", output.decode(errors="replace")).splitlines()
            if not (match := next(filter(None, map(self.pattern.search, reversed(lines))), None)):
                return
            if (step := step_in(match)) is not None:
                self.step = self.steps[rank] = step
        self.seen_at[rank], self._is_news = time.monotonic(), True

    def has_moved(self) -> bool:
        """Since this was last asked."""
        answer, self._is_news = self._is_news, False
        return answer

    def idle(self, rank: int) -> float:
        return time.monotonic() - self.seen_at.get(rank, self.began)


def step_in(match: re.Match[str]) -> int | None:
    """The group named `step`; or else the first that holds a whole number, such as 1200 or 1,200."""
    groups = [match["step"]] if "step" in match.re.groupindex else match.groups()
    numbers = (re.sub("[,_]", "", text).strip() for text in groups if text)
    return next((int(text) for text in numbers if re.fullmatch("[0-9]{1,18}", text)), None)
