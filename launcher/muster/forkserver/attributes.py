"""Makes sure that `stat` tells what the file server says now. An NFS client may answer from a cache for a minute."""

import ctypes
import os
from os import close, stat  # as they are now, whatever the script patches

_AT_FDCWD, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = -100, 0x2000, 0x7FF
_OPENAT2, _RESOLVE_CACHED, _EAGAIN = 437, 0x20, 11
_libc = ctypes.CDLL(None, use_errno=True)
_syscall, _statx = _libc.syscall, getattr(_libc, "statx", None)
_ONLY_IF_CACHED = (ctypes.c_uint64 * 3)(os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_CACHED)
_UNREAD = ctypes.create_string_buffer(256)


def refresh(path: str) -> None:
    """With one request, on Linux 5.12 and later; else with two. Raises OSError."""
    stat(os.path.dirname(path))
    name = os.fsencode(path)
    fd = _syscall(_OPENAT2, _AT_FDCWD, name, _ONLY_IF_CACHED, ctypes.c_size_t(ctypes.sizeof(_ONLY_IF_CACHED)))
    if fd < 0 and ctypes.get_errno() == _EAGAIN:  # the kernel has to look the name up, which brings the attributes
        stat(path)
        return
    if fd >= 0:
        close(fd)
    if not _statx or _statx(_AT_FDCWD, name, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, _UNREAD):
        close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # NFS asks the server at each open
