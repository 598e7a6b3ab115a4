"""Turns a plot into a PNG. The `remate` program runs this module as a filter."""

import sys

import font_source_sans_pro
import resvg_py


def rasterise(svg: str) -> bytes:
    """Renders with a packaged font, since a server may have no fonts installed."""
    fonts = [font_source_sans_pro.font_directory]
    return resvg_py.svg_to_bytes(svg, zoom=2, font_dirs=fonts, sans_serif_family="Source Sans Pro")


if __name__ == "__main__":
    sys.stdout.buffer.write(rasterise(sys.stdin.buffer.read().decode()))
