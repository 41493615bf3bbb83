"""Constructors that differ only in a default, or by a keyword."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Init = TypeVar("_Init", bound=Callable[..., None])


def bind(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A constructor's arguments, `self` first and defaults included. An error names the class."""
    try:
        arguments = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{type(args[0]).__name__}(): {error}") from None
    arguments.apply_defaults()
    return arguments


def with_defaults(init: _Init, **defaults: Any) -> _Init:
    """`init` with other defaults, which `help` and `inspect.signature` show."""
    parameters = [
        parameter.replace(default=defaults.get(name, parameter.default))
        for name, parameter in inspect.signature(init).parameters.items()
    ]
    return _taking(parameters, init, {})


def without(init: _Init, **fixed: Any) -> _Init:
    """`init` with these keywords fixed, and gone from its signature."""
    parameters = inspect.signature(init).parameters.values()
    return _taking([each for each in parameters if each.name not in fixed], init, fixed)


def _taking(parameters: list[inspect.Parameter], init: _Init, fixed: dict[str, Any]) -> _Init:
    signature = inspect.signature(init).replace(parameters=parameters)

    @functools.wraps(init)
    def changed(*args: Any, **kwargs: Any) -> None:
        arguments = bind(signature, *args, **kwargs)
        init(*arguments.args, **arguments.kwargs, **fixed)

    vars(changed)["__signature__"] = signature
    return cast(_Init, changed)
