"""Assembles runs, evaluations and exports from a config."""
