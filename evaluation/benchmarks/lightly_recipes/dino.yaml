# The work per step of lightly_peer.py, for comparing speed and memory.
method:
  name: dino
  prototypes: 2048
  hidden_widths: [2048]
  bottleneck_width: 256
  head_batch_norm: true
  balancing: centring
  freeze_prototypes: 0
  teacher_momentum: 0.99
  teacher_horizon: 1
batch_size: 128
views:
  global: {size: 1, scale: [0.4, 1], saturation: 0.2, solarize: [0, 0.2]}
  local: {count: 0}
optimizer: {name: sgd, lr: 0.06, lr_scaling: none, warmup: 0, weight_decay: 5e-4}
