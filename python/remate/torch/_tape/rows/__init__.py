"""Runs chains of row-wise calls a tile of rows at a time, so that their wide tensors never exist.

    splitter     decides which linear layers begin a chain, and looks after returned logits
    rules        says which calls continue one
    deferred     is the tensor that the user's code holds meanwhile
    expression   remembers the calls, and makes them whole or by tiles
    loss         ends a chain in a cross-entropy

A matrix product may round differently when it has fewer rows. So by default it runs whole, and only
what follows it runs by tiles.
"""
