# MoCo v3 as published (Chen et al., 2021) for ResNet-50, on its 100-epoch schedule.
# It departs in that the heads' BatchNorm takes its statistics over both views together.
# For a ViT, the paper has method.temperature=0.2, AdamW at 1.5e-4 with a decay of 0.1, and optimizer.patch_embedding_lr=0.
method:
  name: mocov3
  temperature: 1.0
fit_to_data: false
backbone: resnet50
image_size: 224
batch_size: 4096
epochs: 100
views:
  global: {scale: [0.2, 1.0]}
optimizer:
  name: lars
  lr: 0.6
  lr_scaling: linear
  warmup: 0.1
  weight_decay: 1e-6
runtime:
  micro_batch: 128
