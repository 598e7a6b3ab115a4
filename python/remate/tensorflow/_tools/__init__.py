"""Calls that answer questions about a step."""
