# DINOv2's ImageNet-1k recipe (Oquab et al., 2023): centring, and one head for images and patches.
# It departs in that KoLeo finds neighbours in the global batch, and not in each GPU's part of it.
# The released models add method.balancing=sinkhorn and method.separate_heads=true; some, backbone.args.reg_tokens=4.
method:
  name: dinov2
  prototype_gain: true
fit_to_data: false
backbone:
  name: vit_large_patch16_224
  args: {drop_path_rate: 0.3, init_values: 0.00001}
  uniform_drop_path: true
image_size: 224
batch_size: 2048
steps: 125000
views:
  global: {interpolation: bicubic}
  local: {interpolation: bicubic}
optimizer:
  name: adamw
  lr: 4e-3
  lr_batch_size: 1024
  lr_scaling: sqrt
  final_lr: 1e-6
  warmup: 0.1
  weight_decay: 0.04
  final_weight_decay: 0.4
  backbone_lr: 0.9  # the last block is one decay step below the heads
  layer_decay: 0.9
  patch_embedding_lr: 0.2
  clip: 3
  clip_by: module
runtime:
  micro_batch: 64
