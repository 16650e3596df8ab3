"""Writes a frozen encoder for other libraries."""
