"""Fills the generated parts of the docs."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def with_section(page, name, text):
    before, begin, rest = page.read_text().partition(f"<!-- {name} -->\n")
    _, end, after = rest.partition("<!-- end -->\n")
    assert end, f"{page} has no place for {name}"
    return before + begin + text + end + after
