"""Turns a settings class into flags, and parsed flags back into its fields."""

import argparse
import os
from dataclasses import fields
from typing import Any, get_args, get_type_hints


def add_flags(parser: argparse.ArgumentParser, config_type: type, title: str) -> None:
    group = parser.add_argument_group(title)
    hints = get_type_hints(config_type)
    for item in fields(config_type):
        kind, *_ = get_args(hints[item.name]) or [hints[item.name]]
        flag = "--" + item.name.replace("_", "-")
        text = item.metadata["help"]
        text += "" if item.default is None else " (default: %(default)s)"
        if kind is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, default=item.default, help=text)
        elif kind == list[str]:
            group.add_argument(flag, nargs="+", help=text)
        else:
            group.add_argument(
                flag, type=kind, default=item.default, choices=item.metadata.get("choices"), help=text
            )


def settings(args: argparse.Namespace, config_type: type) -> dict[str, Any]:
    values = {item.name: getattr(args, item.name) for item in fields(config_type)}
    if "api_key" in values:
        values["api_key"] = values["api_key"] or os.environ.get("MMSERVE_API_KEY")
    return values
