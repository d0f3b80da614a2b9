"""Reading what other frameworks stored."""
