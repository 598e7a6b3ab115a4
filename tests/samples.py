"""The code samples in the README, the manual and the docstrings."""

import doctest
import functools
import inspect
import re
from pathlib import Path

import pytest

import remate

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


def _public_functions(module):
    members = {name: getattr(module, name) for name in module.__all__}
    return {name: e for name, e in members.items() if callable(e) and not inspect.isclass(e)}


def python_samples(framework, *modules):
    """Parameters for a test: the manual's samples of a framework, and the modules' examples."""
    found = [each for each in blocks("python") if _framework_of(*each) == framework]
    for module in modules:
        for name in module.__all__:
            examples = doctest.DocTestParser().get_examples(getattr(module, name).__doc__ or "")
            if examples:
                found.append((f"{module.__name__}.{name}", "".join(e.source for e in examples)))
    assert found
    return [pytest.param(text, id=place) for place, text in found]


def assert_is_documented(module):
    for name, function in _public_functions(module).items():
        if not name.startswith("gradients_"):  # these point to `gradients`
            assert "Args:" in function.__doc__, name
            assert ">>>" in function.__doc__, name


def run_sample(sample, scope, *modules):
    """Returns what the modules' functions returned to it. The files that it names must appear."""
    results = []

    def noting(function):
        @functools.wraps(function)
        def noted(*args, **kwargs):
            results.append(function(*args, **kwargs))
            return results[-1]

        return noted

    with pytest.MonkeyPatch.context() as patch:
        for module in modules:
            for name, function in _public_functions(module).items():
                patch.setattr(module, name, noting(function))
                if name in scope:
                    scope[name] = getattr(module, name)
        scope["remate"] = remate
        exec(sample, scope)
    for name in re.findall(r'"(\w+\.(?:json|html|png|svg))"', sample):
        assert Path(name).stat().st_size > 100, name
    return results


def assert_is_sound(result):
    """Of one of the core's results."""
    if isinstance(result, remate.Plan):
        assert 0 < result.peak_bytes <= result.budget_bytes
    elif isinstance(result, remate.Graph):
        assert result.plain_peak_bytes > result.resident_bytes > 0
    elif isinstance(result, remate.Estimate):
        assert result.fits
        assert 0 < result.smallest_budget <= result.plain_peak
    elif isinstance(result, remate.Profile):
        assert 0 < max(row.seconds for row in result.ops) < result.seconds
    elif isinstance(result, remate.Measurement):
        assert result.added_bytes > 0
    elif isinstance(result, remate.StepCheck):
        assert (result.identical, result.refuses) == (True, True)
    elif isinstance(result, int):
        assert result > getattr(result, "plain", 0)
    else:
        pytest.fail(f"no check is known for {result!r}")


def budget_named_in(sample):
    """The last one, in bytes."""
    return int(re.findall(r'"(\d+)GiB"', sample)[-1]) * 2**30
