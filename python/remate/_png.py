"""Turns a plot into a PNG. The `remate` program runs this module as a filter."""

import sys

import font_roboto
import resvg_py


def rasterise(svg: str) -> bytes:
    """Renders with a packaged font, since a server may have no fonts installed."""
    font = {"font_dirs": [font_roboto.font_directory], "sans_serif_family": "Roboto"}
    return resvg_py.svg_to_bytes(svg, zoom=2, **font)  # type: ignore[arg-type]


if __name__ == "__main__":
    sys.stdout.buffer.write(rasterise(sys.stdin.buffer.read().decode()))
