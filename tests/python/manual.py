"""The pages of the manual, and their examples, as they are today and as they were released."""

import re

from bundled import ROOT


def _find(*patterns):
    return sorted(str(path.relative_to(ROOT)) for each in patterns for path in ROOT.glob(each))


PAGES = _find("README.md", "docs/*.md")
RELEASED = _find("tests/released/*/*.md")


def blocks(page, language):
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def editions(name, language, released_as=None):
    """A page's examples in that language, for each edition in which they differ."""
    released = [page for page in RELEASED if (ROOT / page).name in (name, released_as)]
    pages = [f"docs/{name}", *released]
    return list(dict.fromkeys(tuple(blocks(page, language)) for page in pages))


def commands(start):
    """Every edition's shell commands that start so, each once and without its comment."""
    text = "".join(block for page in PAGES + RELEASED for block in blocks(page, "sh"))
    lines = text.replace("\\\n", "").splitlines()
    found = {line.partition(" #")[0].strip() for line in lines if line.startswith(start)}
    assert found, f"no command starts with {start}"
    return sorted(found)
