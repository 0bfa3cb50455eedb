"""Files with no name, which no kill can leave behind."""

import ctypes
import os

_MFD_CLOEXEC = 1
# conda's Pythons are built against a C library so old that they lack os.memfd_create.
_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create


def memory_file(purpose: str) -> int:
    fd: int = _memfd_create(purpose.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
