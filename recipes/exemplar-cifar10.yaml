# Exemplar networks (Dosovitskiy et al., 2014) with 8,000 classes. The backbone, the views and the schedule are ours.
method: exemplar
fit_to_data: false
subset: 8000
backbone: {name: resnet18, cifar_stem: true}
image_size: 32
batch_size: 256
epochs: 300
optimizer:
  name: adamw
  lr: 1e-3
  warmup: 0.05
  weight_decay: 0.05
