"""The engine of `limit_memory`: it keeps a step within the budget while the user's code runs.

The user's code and autograd run eagerly, once. Each ATen call goes on a tape, and autograd saves
references into that tape instead of tensors. When backward is called, the tape and autograd's graph
are planned, and hooks on autograd's nodes make each saved tensor again just in time.

    scope -> tape -> storages       while forward and the loss run
    engine -> backward -> schedule -> replay       when backward is called
"""
