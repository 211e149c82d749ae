sources: megatron
order:
  window_bytes: 256
  splits: 2
packing:
  seq_len: 12
batch:
  global_size: 2
