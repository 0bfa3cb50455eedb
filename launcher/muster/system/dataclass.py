"""The standard `dataclass`, at less than half the cost to define one. Every launch defines about seventy.

It would compile an `__eq__` and a `__repr__` for each class, and work out a docstring from the signature. Here all
share the same.
"""

import dataclasses

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(kind=None, *, frozen=False):
        def define(kind):
            kind.__doc__ = kind.__doc__ or kind.__name__
            kind.__eq__, kind.__repr__, kind.__hash__ = _is_equal, _describe, None
            return dataclasses.dataclass(kind, eq=False, repr=False, frozen=frozen)

        return define(kind) if kind else define


__all__ = ["dataclass"]


def _is_equal(self: object, other: object) -> bool:
    return type(self) is type(other) and vars(self) == vars(other)


def _describe(self: object) -> str:
    return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
