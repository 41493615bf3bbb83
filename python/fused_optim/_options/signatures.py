"""Constructors that share keywords, or differ only in a default. `help` shows each in full."""

import functools
import inspect
from collections.abc import Callable, Iterable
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


def keywords_of(init: Callable[..., None]) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(init).parameters.values() if p.kind is p.KEYWORD_ONLY]


def spelling_out(
    keywords: Iterable[inspect.Parameter], *, first: bool = False
) -> Callable[[_Init], _Init]:
    """Shows these in the place of a constructor's **options: after its own keywords, or `first`."""

    def decorate(init: _Init) -> _Init:
        signature, own = inspect.signature(init), keywords_of(init)
        shared = [each for each in keywords if each.name not in signature.parameters]
        positional = [p for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        parameters = positional + (shared + own if first else own + shared)
        vars(init)["__signature__"] = signature.replace(parameters=parameters)
        return init

    return decorate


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
