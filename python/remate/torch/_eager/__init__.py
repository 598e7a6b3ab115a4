"""Keeps a forward pass that is not one graph within the budget.

The user's code and autograd run eagerly, once. Each ATen call goes on a tape, and autograd saves
references into that tape instead of tensors. After forward the tape and the autograd graph are
planned, and hooks on autograd's nodes make each saved tensor again just in time.
"""
