"""Keeps weights, optimizer state and activations off the device while no op needs them.

A storage that moves stays the same object, and only its data pointer changes. While the storage is
away, the pointer leads into a mapped file or pinned host memory. So all code sees whole, current
tensors at all times, and the plan's moves decide only what takes the device's memory.
"""
