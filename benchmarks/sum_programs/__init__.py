"""The programs of the X rows: gathers and sums in the shapes of public projects, in plain JAX.

Their ids have the order and skew of the real ones, since XLA's atomics depend on both.
"""
