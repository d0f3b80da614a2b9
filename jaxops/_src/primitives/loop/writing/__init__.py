"""Writes the CUDA C++ in which a team of threads runs one example of a program."""
