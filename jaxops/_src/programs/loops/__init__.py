"""How a user's loop is read, and how it runs on the recurrent kernels."""
