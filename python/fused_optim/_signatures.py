"""Constructors that differ only in a default."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Init = TypeVar("_Init", bound=Callable[..., None])


def with_defaults(init: _Init, **defaults: Any) -> _Init:
    """`init` with other defaults, which `help` and `inspect.signature` show."""
    original = inspect.signature(init)
    signature = original.replace(
        parameters=[
            parameter.replace(default=defaults.get(name, parameter.default))
            for name, parameter in original.parameters.items()
        ]
    )

    @functools.wraps(init)
    def changed(*args: Any, **kwargs: Any) -> None:
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        init(*arguments.args, **arguments.kwargs)

    vars(changed)["__signature__"] = signature
    return cast(_Init, changed)
