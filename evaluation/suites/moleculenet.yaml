# Four of MoleculeNet's tables (Wu et al., 2018), split by scaffold.
datasets:
  bbbp: {train: bbbp.csv, target: p_np}
  bace: {train: bace.csv, target: Class}
  esol: {train: esol.csv, target: measured log solubility in mols per litre}
  tox21: {train: tox21.csv, target: [NR-*, SR-*]}
