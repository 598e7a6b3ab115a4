"""The code samples in the README and the manual."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(language):
    """Each as its page's name and its text."""
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [(page.stem, text) for page in PAGES for text in fence.findall(page.read_text())]


def _framework_of(page, text):
    if "remate.torch" in text:
        return "torch"
    return "tensorflow" if "remate.tensorflow" in text or page == "checkmate" else None


def python_samples(framework):
    """Parameters for a test. Each sample belongs to one framework, or to None."""
    found = [each for each in blocks("python") if _framework_of(*each) == framework]
    assert found
    return [pytest.param(text, id=page) for page, text in found]
