"""Users' cells on the recurrence engine: their parser, their derivatives, and their primitives."""

from jaxops._src.codegen import nvrtc  # noqa: F401 (A stored export needs it, once it is imported.)
