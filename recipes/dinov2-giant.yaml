# DINOv2 on ViT-g/14, sharded over the GPUs. docs/cluster.md works out its memory.
# It has not been run, and its settings have not been checked line by line against the authors' configuration.
method:
  name: dinov2
  prototypes: 131072
  bottleneck_width: 384
  prototype_gain: true
  separate_heads: true
  balancing: sinkhorn
  teacher_momentum: 0.994
  temperature_warmup: 0.06
  freeze_prototypes: 0.002
fit_to_data: false
backbone:
  name: vit_giant_patch14_dinov2
  args: {drop_path_rate: 0.4}
  uniform_drop_path: true
image_size: 224
batch_size: 3072
steps: 625000
views:
  global: {interpolation: bicubic}
  local: {size: 0.4375, interpolation: bicubic}  # 98 px
optimizer:
  name: adamw
  lr: 2e-4
  lr_batch_size: 1024
  lr_scaling: sqrt
  final_lr: 1e-6
  warmup: 0.16
  weight_decay: 0.04
  final_weight_decay: 0.2
  patch_embedding_lr: 0.2
  clip: 3
  clip_by: module
runtime:
  parallelism: fsdp
  activation_checkpointing: true
