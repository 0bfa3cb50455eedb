"""What the ranks of muster.launch return. It travels as output does."""

RESULT = 3  # a stream, beside stdout and stderr


def result_frame(attempt: int, result: bytes) -> bytes:
    """The data of the RESULT stream. A rank's number may mean another process in another attempt."""
    return attempt.to_bytes(4, "big") + result


def parse_result(data: bytes) -> tuple[int, bytes]:
    return int.from_bytes(data[:4], "big"), data[4:]
