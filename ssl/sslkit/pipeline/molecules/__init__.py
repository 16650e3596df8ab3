"""The molecule modality."""
