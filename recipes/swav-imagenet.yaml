# SwAV as published (Caron et al., 2020), on its 100-epoch schedule. The head and views are the method's defaults.
# At a batch of 256 the paper uses optimizer.lr=0.6 with optimizer.lr_batch_size=256, and method.queue_length=3840.
method: swav
fit_to_data: false
backbone: resnet50
image_size: 224
batch_size: 4096
epochs: 100
optimizer:
  name: larc
  lr: 4.8
  lr_batch_size: 4096
  lr_scaling: linear
  initial_lr: 0.3
  final_lr: 0.0048
  warmup: 0.1
  weight_decay: 1e-6
runtime:
  micro_batch: 64
