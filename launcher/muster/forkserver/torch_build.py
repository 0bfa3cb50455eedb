"""Which accelerator torch was built for, read without importing it."""

from __future__ import annotations

import os

UNTESTED = "warm start is untested with ROCm and XPU builds of torch"


def versions(text: str) -> dict[str, str]:
    """Those of cuda, hip and xpu that this `torch/version.py` gives a version."""
    pairs = (line.partition("=")[::2] for line in text.splitlines())
    found = {name.partition(":")[0].strip(): value.strip(" '\"") for name, value in pairs}
    return {name: found[name] for name in ("cuda", "hip", "xpu") if found.get(name, "None") != "None"}


def why_cold(preloads: list[str], path: list[str]) -> str | None:
    """Why these imports, if they need the torch on this `sys.path`, are not worth a try."""
    from .packages import ON_TORCH  # it loads ctypes, which `versions` does without

    if not any(module.partition(".")[0] in ON_TORCH for module in preloads):
        return None
    for folder in path:
        try:
            with open(os.path.join(folder, "torch", "version.py"), errors="replace") as file:
                built_for = versions(file.read())
        except OSError:
            continue
        return UNTESTED if built_for.keys() - {"cuda"} else None
    return None
