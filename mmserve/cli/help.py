"""Help that leads with what people need, and errors of one line."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

USAGE_ERROR = 2  # as in argparse


class Parser(argparse.ArgumentParser):
    hint = ""

    def error(self, message: str) -> NoReturn:
        hint = f"Try: {self.hint}   " if self.hint else ""
        self.exit(USAGE_ERROR, f"{self.prog}: error: {message}\n{hint}See: {self.prog} --help\n")


class ShortHelp(argparse.Action):
    """Prints the text that it is given, where argparse would list every flag."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(self.const)
        parser.exit()


def describe_flags(actions: Sequence[argparse.Action], values: dict[str, str]) -> str:
    """A line for each flag in `values`, which has a word for what follows the flag."""
    helps = {action.option_strings[0]: action.help or "" for action in actions}
    return "\n".join(
        f"  {f'{flag} {value}':<19}{helps[flag].partition(' (default: ')[0]}"
        for flag, value in values.items()
    )
