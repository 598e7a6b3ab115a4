"""Captures a step ahead of time, through Dynamo and fake tensors, and writes its plan as code."""
