"""What the commands' options have in common."""

from __future__ import annotations

import json
from typing import Any

import click


def assignments(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    """Reads NAME=VALUE. A value is JSON, or else text."""
    params = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE")
        try:
            params[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            params[name] = text
    return params
