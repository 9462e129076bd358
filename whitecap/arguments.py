"""Holds the public calls to their annotations, so that a wrong argument is named before any work."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from pydantic import GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import core_schema

from whitecap.errors import WhitecapError, did_you_mean

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
# For `Annotated`: the argument must be an instance, and its fields are not looked into.
INSTANCE = GetPydanticSchema(lambda kind, _: core_schema.is_instance_schema(kind))


def checks_arguments(call: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    signature = inspect.signature(call)

    @functools.wraps(call)
    def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        for name in keywords.keys() - signature.parameters.keys():
            raise WhitecapError(
                f"`{call.__name__}` has no argument '{name}'.{did_you_mean(name, signature.parameters)}"
            )
        try:
            given = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise WhitecapError(f"`{call.__name__}` was called wrongly: {error}.") from None
        for name, value in given.arguments.items():
            try:
                given.arguments[name] = TypeAdapter(signature.parameters[name].annotation).validate_python(value)
            except ValidationError as error:
                faults = dict.fromkeys(fault["msg"].removeprefix("Input should be ") for fault in error.errors())
                raise WhitecapError(
                    f"`{call.__name__}` cannot take {value!r:.60} as '{name}'. It needs: {'; or '.join(faults)}."
                ) from None
        return call(*given.args, **given.kwargs)

    return checked
