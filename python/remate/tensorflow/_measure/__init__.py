"""Reads time and memory from running ops."""
