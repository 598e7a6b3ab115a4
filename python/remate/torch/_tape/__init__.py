"""The engine of `limit_memory`: it keeps a step within the budget while the user's code runs.

The user's code and autograd run eagerly, once. Each ATen call goes on a tape, and autograd saves
references into that tape instead of tensors. When backward is called, the tape and autograd's graph
are planned, and each saved tensor is made again just in time. The bookkeeping is in src/tape.

    module_hooks -> scope -> the core's recorder -> native    while forward and the loss run
    engine -> backward -> node_costs -> planning              at a backward on a new path
    replay -> observation                                     while backward runs
"""
