# The work per step of lightly_peer.py, for comparing speed and memory.
method: {name: mae, mask_ratio: 0.75, decoder_width: 64, decoder_depth: 1, decoder_heads: 2}
batch_size: 128
resolution_ramp: 1
views:
  global: {scale: [0.2, 1]}
optimizer: {name: adamw, lr: 1.5e-3, lr_scaling: none, warmup: 0.05, weight_decay: 0.05}
