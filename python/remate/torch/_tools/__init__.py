"""The calls that inspect a step."""
