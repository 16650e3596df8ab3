# The work per step of lightly_peer.py, for comparing speed and memory.
method: {name: swav, prototypes: 512, hidden_widths: [512], freeze_prototypes: 0}
batch_size: 128
views:
  global: {size: 1, scale: [0.14, 1]}
  local: {count: 0}
optimizer: {name: adamw, lr: 1e-3, lr_scaling: none, warmup: 0, weight_decay: 1e-6}
