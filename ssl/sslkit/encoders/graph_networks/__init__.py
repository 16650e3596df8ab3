"""Graph neural networks for molecules."""
