"""Settings: their schema, loading, automatic choices, and the comparison on resume."""
