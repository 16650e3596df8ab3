# Exemplar networks (Dosovitskiy et al., 2014) with the largest number of classes that the paper tried.
# It trained a small network on 32 px patches, so the backbone, the views and the schedule are ours.
method: exemplar
fit_to_data: false
subset: 32000
backbone: resnet50
image_size: 224
batch_size: 256
epochs: 300
optimizer:
  name: sgd
  lr: 0.05
  lr_scaling: linear
  warmup: 0.05
  weight_decay: 1e-4
runtime:
  micro_batch: 64
