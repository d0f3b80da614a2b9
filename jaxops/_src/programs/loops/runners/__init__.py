"""The ways to run one part of a split loop, one in each file."""
