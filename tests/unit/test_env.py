import pytest
from jit_support import Site

from muster.extensions import folders


@pytest.mark.parametrize("kind", ["nfs4", "lustre", "fuse.sshfs", "ext4", "fuse.fuse-overlayfs"])
def test_kernel_caches_move_to_local_disk_only_when_home_is_on_the_network(tmp_path, monkeypatch, kind):
    site = Site(tmp_path)
    table = site.write("mounts", f"/dev/a / ext4 rw 0 0\nserver:/home {site.home} {kind} rw 0 0\n")
    monkeypatch.setattr(folders, "MOUNTS", tmp_path / table)
    moved = folders.kernel_caches(site.env)
    if kind in ("ext4", "fuse.fuse-overlayfs"):
        assert moved == {}
    else:
        assert moved["TRITON_CACHE_DIR"] == f"{site.local}/kernels/triton"
        assert moved["TORCHINDUCTOR_CACHE_DIR"] == f"{site.local}/kernels/inductor"
        assert "TRITON_CACHE_DIR" not in folders.kernel_caches(site.env | {"TRITON_CACHE_DIR": "/mine"})
