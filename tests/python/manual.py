"""The pages of the manual, and their examples."""

import re

from bundled import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(page, start):
    """The page's shell commands that start so, without their comments."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line.partition(" #")[0].strip() for line in lines if line.startswith(start)]
