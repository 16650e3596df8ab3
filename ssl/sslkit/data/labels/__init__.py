"""Class names, targets and masks."""
