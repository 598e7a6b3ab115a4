"""Checks that a front end's framework is there and new enough."""

import importlib
import importlib.util
import re


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def require(package: str, oldest: str, *, extra: str) -> None:
    advice = f'remate.{extra} needs {package} {oldest} or later: pip install "remate[{extra}]"'
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(advice, name=package)
    found = importlib.import_module(package).__version__
    if _release(found) < _release(oldest):
        raise ImportError(f"{advice} (found {found})", name=package)
