# The work per step of lightly_peer.py, for comparing speed and memory.
method: {name: lejepa, hidden_widths: [512, 512], embedding_width: 64, directions: 256}
batch_size: 128
views:
  global: {size: 1, scale: [0.08, 1], count: 3}
  local: {count: 0}
optimizer: {name: sgd, lr: 0.06, lr_scaling: none, warmup: 0, weight_decay: 5e-4}
