"""`layout` and `swizzle` show and save their pictures through this module."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from cutgen.cli.flags import PATH, json_flag, together
from cutgen.cli.output import result, write
from cutgen.core.files import XML_COMMENT, File, seal
from cutgen.cute.picture import Picture

picture_flags = together(
    click.option("--svg", type=PATH, help="Write the picture to this file, not the terminal."),
    click.option("--draw/--no-draw", default=True, help="Whether to draw tables in the terminal."),
    json_flag,
)


def save_svg(picture: Picture, path: Path | None) -> None:
    if path is not None:
        File(path, "<svg", "--svg").write(seal(picture.svg(), XML_COMMENT))


def print_result(flags: dict[str, Any], document: dict[str, Any], lines: list[str], picture: Picture | None) -> None:
    svg = flags["svg"]
    wrote = [f"\nwrote {click.format_filename(svg)}"] if svg else []
    result(flags["as_json"], {**document, "svg": svg}, lines + wrote)
    if picture and picture.grids and flags["draw"] and not svg and not flags["as_json"]:
        on_terminal = sys.stdout.isatty()
        width = min(shutil.get_terminal_size().columns, 1000) if on_terminal else 200
        write("\n" + picture.text(width, colour=on_terminal and not os.environ.get("NO_COLOR")))
