"""The pages of the manual, and the Python in them."""

import re
import textwrap

from tests.support.paths import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def text(page):
    return PAGES[page].read_text("utf-8")


def blocks(page):
    found = re.findall(r"```py(?:thon)?\n(.*?)^ *```", text(page), re.S | re.M)
    return [textwrap.dedent(block) for block in found]


def code(page):
    """All of a page's Python blocks, as one script."""
    return "".join(blocks(page))
