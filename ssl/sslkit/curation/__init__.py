"""Near-duplicates, balanced subsets, outliers, and the samples that are most worth labelling."""
