# DINOv2 scaled down to CIFAR-10, which the paper does not cover.
method:
  name: dinov2
  prototypes: 4096
  balancing: sinkhorn
  separate_heads: true
  freeze_prototypes: 0.005
fit_to_data: false
backbone:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, drop_path_rate: 0.1}
image_size: 32
batch_size: 512
epochs: 200
views:
  global: {blur: 0}
  local: {count: 4, size: 0.5, scale: [0.1, 0.32], blur: 0}
optimizer:
  name: adamw
  lr: 5e-4
  lr_scaling: linear
  final_lr: 1e-6
  weight_decay: 0.04
  final_weight_decay: 0.4
  clip: 3
