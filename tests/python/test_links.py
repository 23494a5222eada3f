"""Every link of the manual that stays in the repository leads somewhere."""

import re

import pytest

from bundled import ROOT
from manual import PAGES


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links(page):
    source = ROOT / page
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(source)):
        name, _, anchor = link.partition("#")
        target = source.parent / name if name else source
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
