"""One thin module per public function."""
