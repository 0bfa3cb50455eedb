"""Where builds lie: a folder on the node's own disk, and a cache that outlives the node."""

import os
import stat
from collections.abc import Iterator, Mapping

from muster.errors import MusterError
from muster.system.folders import answers, cache_home, home

MOUNTS = "/proc/self/mounts"
_NETWORK = (
    *("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs"),
    *("panfs", "dvs", "afs", "9p", "virtiofs", "gfs2", "ocfs2", "fuse"),
)
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.squashfuse", "fuseblk")  # what rootless containers run on


def walk(roots: list[str], skip: tuple[str, ...], limit: int) -> Iterator[str]:
    """At most `limit` paths under the roots, shallowest first, so that a data set cannot stall a search."""
    queue = list(roots)
    for folder in queue:
        try:
            with os.scandir(folder) as entries:
                for _, entry in zip(range(limit // 4), entries, strict=False):
                    yield entry.path
                    if entry.is_dir(follow_symlinks=False) and not entry.name.startswith((".", *skip)):
                        queue.append(entry.path)
                    if (limit := limit - 1) == 0:
                        return
        except OSError:
            continue


def is_shared(path: str) -> bool:
    """Whether other hosts may have this path open."""
    if not answers(path):
        return True
    path, kind = os.path.realpath(path) + "/", ""
    longest = 0
    with open(MOUNTS, errors="surrogateescape") as mounts:
        for line in mounts:
            _, point, its_kind = line.split(" ", 3)[:3]
            point = point.replace("\\040", " ").rstrip("/") + "/"
            if path.startswith(point) and len(point) >= longest:
                longest, kind = len(point), its_kind
    return kind.startswith(_NETWORK) and not kind.startswith(_LOCAL_FUSE)


def others_can_write(folder: str) -> bool:
    status = os.stat(folder)
    # With umask 002 every folder is writable by the user's own group, which has the user's number.
    group = 0 if status.st_gid == os.geteuid() else stat.S_IWGRP
    return status.st_uid not in (0, os.geteuid()) or bool(status.st_mode & (stat.S_IWOTH | group))


def make_private(folder: str) -> bool:
    """Makes the folder. False if that fails, or if someone else could have put code in it."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.lstat(folder)
        if status.st_uid != os.geteuid() or others_can_write(folder):
            return False
        if status.st_mode & 0o077:
            os.chmod(folder, 0o700)  # ranks make what is inside with their own umask
        return os.access(folder, os.W_OK)
    except OSError:
        return False


def local_root(environ: Mapping[str, str]) -> str:
    """The user's own folder on a disk of this node from which libraries can be loaded."""
    for base in (environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "/dev/shm"):
        if not (os.path.isabs(base) and os.path.isdir(base)) or is_shared(base):
            continue
        swappable = others_can_write(base) and not os.stat(base).st_mode & stat.S_ISVTX
        root = os.path.join(base, f"muster-builds-{os.geteuid()}")
        if not swappable and not os.statvfs(base).f_flag & os.ST_NOEXEC and make_private(root):
            return root
    raise MusterError(
        "found no private folder on a local disk to build in. "
        "Set TMPDIR to a local folder of your own that is not mounted noexec."
    )


def hold(folder: str) -> int:
    """Marks a folder as in use, so that nothing prunes it, until the descriptor is closed."""
    import fcntl

    while True:
        os.makedirs(folder, 0o700, exist_ok=True)
        held = os.open(folder, os.O_RDONLY)
        fcntl.flock(held, fcntl.LOCK_SH)
        if os.fstat(held).st_nlink:
            return held
        os.close(held)  # it was pruned while we waited


def home_cache(environ: Mapping[str, str]) -> str:
    return os.path.join(cache_home(environ), "builds")


def cache_root(environ: Mapping[str, str]) -> str:
    """The persistent cache. Where home is read-only, stalled or not private, one that lasts as long as the node."""
    in_home = home_cache(environ)
    return in_home if answers(in_home) and make_private(in_home) else os.path.join(local_root(environ), "cache")


def kernel_caches(environ: Mapping[str, str]) -> dict[str, str]:
    """Triton and Inductor write thousands of small files, over which ranks race and hang on NFS."""
    if not is_shared(home(environ)):
        return {}
    names = {"TORCHINDUCTOR_CACHE_DIR": "inductor"}
    if not environ.get("TRITON_HOME"):
        names["TRITON_CACHE_DIR"] = "triton"
    try:
        kernels = f"{local_root(environ)}/kernels"
        os.utime(hold(kernels))
    except (MusterError, OSError):
        return {}  # the job may well need neither
    return {name: f"{kernels}/{tool}" for name, tool in names.items() if not environ.get(name)}
