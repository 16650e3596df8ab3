"""Turns samples into augmented views."""
