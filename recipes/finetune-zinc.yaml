# Aims at the test MAE of 0.056 that Menegaux et al. (2023) give for CSA on ZINC's 12,000 molecules.
# UNMEASURED: it has not run at this length. The network has LayerNorm where theirs has BatchNorm.
# sslkit finetune scratch --recipe finetune-zinc --train train.csv --test test.csv --target COLUMN --out RUN
method:
  name: finetune
  hidden_widths: [32, 16]
samples: molecules
fit_to_data: false
backbone:
  name: graph-transformer
  structure: chromatic
  width: 64
  depth: 10
  heads: 8
  walk_steps: 20
  attention_dropout: 0.5
  pooling: sum
batch_size: 32
epochs: 2000
optimizer:
  name: adamw
  lr: 1e-3
  lr_scaling: none
  warmup: 0.025
  weight_decay: 1e-5
  clip: 1.0
