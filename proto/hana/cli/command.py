"""The entry point, error handling and argument types shared by the four commands."""

import argparse
import io
import os
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from hana.errors import HanaError, UsageError, convert_to_usage_errors
from hana.runtime import (
    configure_allocator,
    disable_blas_threads,
    enable_huge_pages,
    is_float32_forced,
)


class CommandParser(argparse.ArgumentParser):
    """An argument parser with one-line error messages and no flag abbreviations."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, suggest_on_error=True, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {escape_unprintable(message)}\n")


def escape_unprintable(text: str) -> str:
    """Escape line breaks, terminal control characters and undecodable bytes.

    Args:
        text: Untrusted text, such as a file name, that will be printed on one line.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def run_command(parser: CommandParser, argv: Sequence[str] | None) -> int:
    """Parse the arguments and call the `run` handler that they select.

    Args:
        parser: A parser whose defaults include `run`.
        argv: The arguments, or None for `sys.argv[1:]`.

    Returns:
        The exit status: the handler's, or 1 for an error, 2 for a usage error and 130 for SIGINT.
    """
    args = parser.parse_args(argv)
    _configure_process()
    try:
        with convert_to_usage_errors():
            is_float32_forced()
        return int(args.run(args) or 0)
    except HanaError as error:
        print(f"{parser.prog}: {escape_unprintable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def add_force_flag(parser: argparse.ArgumentParser) -> None:
    """Add --force, which `hana_imaging.output_policy.OutputPolicy` takes.

    Args:
        parser: The parser of a command that writes files.
    """
    help_text = "overwrite an output file even if it has no hana-jscc provenance tag"
    parser.add_argument("--force", action="store_true", help=help_text)


def _configure_process() -> None:
    """Apply the process-wide settings that commands change and library code must not."""
    from tqdm import tqdm

    disable_blas_threads()
    enable_huge_pages()
    configure_allocator()  # before any thread creates a malloc arena
    tqdm.set_lock(threading.RLock())  # the default lock starts a helper process
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # the command reports gRPC errors itself
    # Pillow warns about malformed metadata, and about image sizes that are rejected anyway.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Flush each line to log files. On Windows the encoding may lack Greek letters.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")


def create_lazy_handler(target: str) -> Callable[[argparse.Namespace], object]:
    """Return a command handler that imports its implementation when it is called.

    Args:
        target: The implementation, as 'module:function'.
    """
    return lambda args: pkgutil.resolve_name(target)(args)


def format_model_table(entries: list[dict[str, Any]]) -> str:
    """Format a table with one row per set of weights.

    Args:
        entries: Dictionaries with the keys `name`, `dataset`, `parameters` and `fingerprint`.
    """
    return "\n".join(
        f"{escape_unprintable(entry['name']):<16} {entry['dataset']:<8} "
        f"{entry['parameters']:>9} parameters  {entry['fingerprint']}"
        for entry in entries
    )


def set_type_name[Function: Callable[..., Any]](name: str) -> Callable[[Function], Function]:
    """Return a decorator that sets the type name in argparse's "invalid NAME value" error.

    Args:
        name: The name to show for the decorated argument type.
    """

    def rename_function(function: Function) -> Function:
        function.__name__ = name
        return function

    return rename_function


def create_positive_parser[Number: (int, float)](
    number_type: Callable[[str], Number],
) -> Callable[[str], Number]:
    """Return an argument type that accepts finite positive numbers.

    Args:
        number_type: `int` or `float`.
    """

    @set_type_name("positive_number")
    def parse_positive_number(text: str) -> Number:
        if not 0 < number_type(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be a finite positive number, not {text}")
        return number_type(text)

    return parse_positive_number
