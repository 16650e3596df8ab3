"""Checks the arguments of a public function against its annotations."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from sslkit.errors import InputError

_TITLES: dict[Any, str] = {
    NoneType: "None",
    os.PathLike: "a path",
    Callable: "a callable",
    Iterable: "a list",
    Mapping: "a dict",
    Sequence: "a list",
    Dataset: "a Dataset",
    nn.Module: "a torch.nn.Module",
    type: "a Method subclass",
    bool: "a bool",
    float: "a number",
    int: "an int",
    str: "a str",
}


def check_argument_types[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @wraps(function)
    def call_checked(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        check_arguments(function, inspect.signature(function).bind(*arguments, **options).arguments)
        return function(*arguments, **options)

    return call_checked


def check_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    hints = get_type_hints(function)
    for name, value in arguments.items():
        if not _matches_annotation(value, hints[name]):
            kinds = [get_origin(option) or option for option in _list_alternatives(hints[name])]
            expected = " or ".join(_TITLES[kind] for kind in kinds if kind in _TITLES)
            found = type(value).__name__
            if isinstance(value, list | tuple) and value:
                found += f" of {', '.join(sorted({type(item).__name__ for item in value}))}"
            raise InputError(f"{function.__name__}: the argument {name} must be {expected}, not {found}.")


def _list_alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _matches_annotation(value: Any, annotation: Any) -> bool:
    return any(_matches_alternative(value, option) for option in _list_alternatives(annotation))


def _matches_alternative(value: Any, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if kind is Any:
        return True
    if kind is Dataset:  # anything that can be indexed by position
        return isinstance(value, Dataset) or (hasattr(value, "__getitem__") and not isinstance(value, Mapping | bytes))
    if kind in (Sequence, Iterable):
        if isinstance(value, list | tuple):
            return all(_matches_annotation(item, get_args(annotation)[0]) for item in value)
        return isinstance(value, kind) and not isinstance(value, bytes)
    if kind in (int, float):
        return isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    return isinstance(value, bool | np.bool_ if kind is bool else kind)
