"""Lets accelerate's launcher run without importing torch, which takes longer than all else in a launch.

While accelerate is imported, the stand-in is whatever its modules make of it: a base class, a decorator, an
annotation. Afterwards it answers the questions about devices that are listed here. Any other use calls `give_up`,
and the launch is asked for again with the real torch. So a new accelerate may be slower, but is never misled.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

_PACKAGES = ("torch", "numpy", "safetensors", "deepspeed")
# These bring devices that only they can count.
_PLUG_INS = (
    *("torch_xla", "torch_npu", "torch_mlu", "torch_musa", "torch_sdaa", "torch_neuronx"),
    *("habana_frameworks", "intel_extension_for_pytorch"),
)


class TorchStandIn:
    """A finder of modules, and their loader."""

    def __init__(self, gpus: int, give_up: Callable[[], NoReturn]) -> None:
        self.give_up, self.is_strict = give_up, False
        build = _build()
        if build is None or build.get("xpu") or any(map(find_spec, _PLUG_INS)):
            give_up()
        has_cuda = self.has_cuda = bool(build.get("cuda") or build.get("hip"))
        self.packages = [name for name in _PACKAGES if find_spec(name)]
        self.answers: dict[str, object] = {
            "torch.accelerator.current_accelerator": SimpleNamespace(type="cuda") if has_cuda else None,
            "torch.get_device_module": _Anything("torch.cuda", self),
            "torch.cuda.is_available": has_cuda and gpus > 0,
            "torch.cuda.device_count": gpus if has_cuda else 0,
            "torch.cuda.is_bf16_supported": True,  # each rank's Accelerator asks again
            "torch.distributed.is_available": True,
            "torch.distributed.get_default_backend_for_device": "nccl",
            **dict.fromkeys(("torch.backends.mps.is_available", "torch.backends.mps.is_built"), False),
            "torch.xpu.is_available": False,
            "torch.xpu.device_count": 0,
        }

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.partition(".")[0] in self.packages else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Anything(spec.name, self)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _Anything(ModuleType):
    """A module, or anything in one, by its dotted name."""

    def __init__(self, name: str, stand_in: TorchStandIn) -> None:
        super().__init__(name)
        self._stand_in = stand_in

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return _Anything(f"{self.__name__}.{name}", self._stand_in)

    def __call__(self, *arguments: object, **named: object) -> Any:
        answers = self._stand_in.answers
        return answers[self.__name__] if self.__name__ in answers else self._use()

    def _use(self, *_: object) -> Any:
        if self._stand_in.is_strict:
            self._stand_in.give_up()
        return self

    __or__ = __ror__ = __getitem__ = _use

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return (type("StandIn", (), {}),)

    def __bool__(self) -> bool:
        return self._use() is self

    def __eq__(self, other: object) -> bool:
        return self._use() is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        self._use()
        return self.__name__

    def __iter__(self) -> NoReturn:
        self._stand_in.give_up()


def _build() -> dict[str, Any] | None:
    """What torch's version.py says that it was built for."""
    spec = find_spec("torch")
    if "torch" in sys.modules or not (spec and spec.origin):
        return None
    names: dict[str, Any] = {}
    with open(os.path.join(os.path.dirname(spec.origin), "version.py"), "rb") as file:
        exec(file.read(), names)
    return names
