"""Segmentation on a frozen encoder's feature maps."""
