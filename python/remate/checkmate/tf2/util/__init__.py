"""Helpers for Checkmate's examples."""
