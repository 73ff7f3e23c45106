"""The ``compact`` codec, which uses the base's exponents to say more briefly what changed.

A float's chance of a change halves with each step up in its exponent. So a tile sorts the elements
of its region into *classes* by their exponent in the *base*, which is the weights before the delta,
and gives each change as a *rank* within its class.

``encoding`` turns ``fast`` tiles into these, and ``decoding`` turns these into the changes that a
``fast`` tile would hold. Nothing else knows of ranks.
"""
