"""Probes, meters and clocks."""
