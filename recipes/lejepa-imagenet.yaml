# LeJEPA with the settings that its authors recommend (Balestriero and LeCun, 2025). The batch and the length are ours.
method: lejepa
fit_to_data: false
backbone: resnet50
image_size: 224
batch_size: 512
epochs: 100
optimizer:
  name: adamw
  lr: 5e-4
  lr_scaling: none
  final_lr: 5e-7
  warmup: 0.01
  weight_decay: 5e-4  # 0.05 for a ViT
runtime:
  micro_batch: 64
