# DINO as published (Caron et al., 2021), on its 100-epoch schedule. The head and views are the method's defaults.
# Longer runs in the paper warm the teacher up to method.final_teacher_temperature=0.07.
method: dino
fit_to_data: false
backbone:
  name: vit_small_patch16_224
  args: {drop_path_rate: 0.1}
image_size: 224
batch_size: 512
epochs: 100
views:
  global: {interpolation: bicubic}
  local: {interpolation: bicubic}
optimizer:
  name: adamw
  lr: 5e-4
  lr_scaling: linear
  final_lr: 1e-6
  warmup: 0.1
  weight_decay: 0.04
  final_weight_decay: 0.4
  clip: 3
runtime:
  micro_batch: 64
