# I-JEPA as published (Assran et al., 2023). It departs in that blocks have fixed patch counts, and that the teacher's
# momentum follows a cosine and not a line.
method:
  name: ijepa
  decoder_heads: 16
fit_to_data: false
backbone:
  name: vit_huge_patch14_gap_224
  args: {fc_norm: false}
image_size: 224
batch_size: 2048
epochs: 300
optimizer:
  name: adamw
  lr: 1e-3
  lr_scaling: none
  initial_lr: 2e-4
  final_lr: 1e-6
  warmup: 0.1333
  weight_decay: 0.04
  final_weight_decay: 0.4
runtime:
  micro_batch: 64
