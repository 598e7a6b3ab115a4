"""Runs chains of row-wise calls a tile of rows at a time, so that their wide tensors never exist.

A chain is a wide linear layer and the calls after it that work on each row by itself.

    splitter     decides which linear layers begin a chain, and looks after returned logits
    rules        says which calls continue one
    deferred     is the tensor that the user's code holds meanwhile
    expression   remembers the calls, and makes them whole or by tiles
    loss         ends a chain in a cross-entropy

A matrix product may round differently when it has fewer rows. So by default it runs whole, and only
what follows it runs by tiles.
"""
