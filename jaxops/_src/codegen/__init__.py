"""Scalar programs: their expressions, their values in JAX, their C++, and its compiler."""
