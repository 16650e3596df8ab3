# Distils --teacher into the CIFAR-stem ResNet-18. The settings are ours.
method: distill
fit_to_data: false
backbone: {name: resnet18, cifar_stem: true}
image_size: 32
batch_size: 512
epochs: 200
views:
  global: {scale: [0.5, 1.0]}
optimizer:
  name: adamw
  lr: 1e-3
  warmup: 0.05
  weight_decay: 0.05
