"""Parses arguments and calls the public function of the same name."""
