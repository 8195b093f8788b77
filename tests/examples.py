"""The commands in docs/layouts.md, with the output that the page shows for them."""

import re
import shlex

from tests.manual import PAGES

PAGE = PAGES["layouts"]


def examples():
    """Each block's arguments, and a pattern for its output, in which a line of dots stands for any lines."""
    for command, shown in re.findall(r"```(?:sh|console)\n(?:\$ )?cutgen (.*)\n((?:.*\n)*?)```", PAGE.read_text()):
        yield shlex.split(command), "(?s:.*)".join(map(re.escape, (shown or "...\n").split("...\n")))
