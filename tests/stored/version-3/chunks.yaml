sources:
- path: data/chunks.bin
  eos_id: 7
order:
  window_bytes: 256
  splits: 2
batch:
  global_size: 2
  labels: shifted
  last: drop
packing:
  seq_len: 12
