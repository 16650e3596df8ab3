"""A backbone with its preprocessing."""
