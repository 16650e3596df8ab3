# BYOL as published (Grill et al., 2020), on its 100-epoch schedule.
# It departs in that the heads' BatchNorm takes its statistics over both views together.
method:
  name: byol
  teacher_momentum: 0.99
fit_to_data: false
backbone: resnet50
image_size: 224
batch_size: 4096
epochs: 100
views:
  global: {interpolation: bicubic}
optimizer:
  name: lars
  lr: 0.45
  lr_scaling: linear
  warmup: 0.1
  weight_decay: 1e-6
runtime:
  micro_batch: 128
