"""Reads a loop into a program of few kinds of operations, and finds its examples."""
