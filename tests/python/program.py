"""Runs the native `remate` program."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAM = os.environ.get("REMATE_PROGRAM") or str(Path(sys.executable).with_name("remate"))


def remate(line, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([PROGRAM, *line.split()], text=True, check=False, **options)


def output(line, **options):
    result = remate(line, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def error(line, status, **options):
    result = remate(line, **options)
    assert (result.returncode, result.stdout) == (status, "")
    assert result.stderr.startswith("remate: ")
    assert result.stderr.count("\n") == 1
    return result.stderr
