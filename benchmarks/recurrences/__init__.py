"""Recurrent programs in plain JAX and Flax, of the shapes that public projects have.

Each public function outside `parts.py` builds one from its sizes. None of them knows of jaxops.
"""
