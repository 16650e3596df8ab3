# The work per step of lightly_peer.py, for comparing speed and memory.
method: {name: vicreg, hidden_widths: [2048], embedding_width: 2048}
batch_size: 128
views:
  global: {size: 1, scale: [0.08, 1]}
optimizer: {name: sgd, lr: 0.001, lr_scaling: none, warmup: 0, weight_decay: 5e-4}
