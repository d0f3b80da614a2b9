"""Users' cells: from a Python function to the recurrence's primitives and their kernels."""
