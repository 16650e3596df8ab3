"""What all commands share: the log level options, and the call of their public function."""

import logging
from contextlib import nullcontext
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand
from typer.main import get_command

import sslkit
from sslkit.console import logger
from sslkit.signals import TIME_LIMIT_SIGNALS, block_signals


def _set_log_level(parameter: typer.CallbackParam, is_given: bool) -> None:
    if is_given:
        logger.setLevel(logging.WARNING if parameter.name == "quiet" else logging.DEBUG)


def _build_level_option(flag: str, help: str) -> Any:
    return Option(flag, help=help, callback=_set_log_level, expose_value=False)


_level_options = typer.Typer(add_completion=False)


@_level_options.command()
def _declare_level_options(
    quiet: Annotated[bool, _build_level_option("--quiet", "Print only warnings and errors.")] = False,
    verbose: Annotated[bool, _build_level_option("--verbose", "Also print every setting of a run.")] = False,
) -> None:
    """Never called: `Command` copies its options."""


class Command(TyperCommand):
    """Gives every command `--quiet` and `--verbose`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params += get_command(_level_options).params


def call_api(name: str, options: dict[str, Any], *, saves: bool = False) -> None:
    """Call the public function `name`. With `saves`, time limit signals are blocked until it can checkpoint."""
    with block_signals(TIME_LIMIT_SIGNALS) if saves else nullcontext():
        getattr(sslkit, name)(**{key: value for key, value in options.items() if value is not None})
