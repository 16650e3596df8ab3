# DeepCluster v2 as published with SwAV (Caron et al., 2020), on its 400-epoch schedule.
# It departs in that no pass over the data comes before training: the first epoch clusters what it has seen so far.
method: deepcluster
fit_to_data: false
backbone: resnet50
image_size: 224
batch_size: 4096
epochs: 400
views:
  global: {size: 0.7143, scale: [0.08, 1.0]}  # 160 px
  local: {count: 4}
optimizer:
  name: larc
  lr: 4.8
  lr_batch_size: 4096
  lr_scaling: linear
  initial_lr: 0.3
  final_lr: 0.0048
  warmup: 0.025
  weight_decay: 1e-6
runtime:
  micro_batch: 64
