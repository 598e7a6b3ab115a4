"""Runs a step on tensors that have no memory, so that the tape can record and plan it as usual.

    the user's code -> the tape -> DryDevice, in place of the kernels

A hollow tensor is an ordinary CPU tensor to all other code, so a model takes the path that it takes
in training. Small tensors that come from the batch alone, such as masks, keep their real values.
"""
