# EuroSAT's RGB tiles (Helber et al., 2019), in class directories.
datasets:
  eurosat: {train: eurosat/train, test: eurosat/test}
