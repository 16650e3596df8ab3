"""Scores a frozen encoder."""
