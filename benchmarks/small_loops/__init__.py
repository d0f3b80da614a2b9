"""Loops with a small state, in plain JAX. None of them knows of jaxops.

Each public function outside `parts.py` takes a `scan` and its sizes, and gives the summed loss of a
batch and its arguments.
"""
