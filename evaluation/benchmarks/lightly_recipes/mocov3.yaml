# The work per step of lightly_peer.py, for comparing speed and memory.
method: {name: mocov3, hidden_widths: [1024], embedding_width: 256}
batch_size: 128
views:
  global: {size: 1, scale: [0.08, 1]}
  local: {count: 0}
optimizer: {name: sgd, lr: 0.06, lr_scaling: none, warmup: 0, weight_decay: 5e-4}
