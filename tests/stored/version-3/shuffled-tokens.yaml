sources: data/long.bin
order:
  window_bytes: 49152
packing:
  seq_len: 4
  strategy: none
  overlong: truncate
batch:
  global_size: 8
