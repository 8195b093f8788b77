"""What `layout` and `swizzle` share: showing a picture, and saving it."""

import os
import shutil
import sys
from pathlib import Path

import click

from cutgen.cli.flags import json_flag, together
from cutgen.cli.output import echo, write
from cutgen.core.files import XML_COMMENT, File, seal
from cutgen.cute.picture import Picture

picture_flags = together(
    click.option("--svg", type=click.Path(path_type=Path), help="Write the picture to this file, not the terminal."),
    click.option("--draw/--no-draw", default=True, help="Whether to draw tables in the terminal."),
    json_flag,
)


def save_svg(picture: Picture, path: Path | None) -> None:
    if path is not None:
        File(path, "<svg", "--svg").write(seal(picture.svg(), XML_COMMENT))


def show_picture(picture: Picture | None, svg: Path | None, draw: bool) -> None:
    if svg:
        echo(f"\nwrote {click.format_filename(svg)}")
    elif draw and picture and picture.grids:
        on_terminal = sys.stdout.isatty()
        width = min(shutil.get_terminal_size().columns, 1000) if on_terminal else 200
        write("\n" + picture.text(width, colour=on_terminal and not os.environ.get("NO_COLOR")))
