sources:
- path: data/many
  stream: true
tokenizer:
  type: byte
order:
  window_bytes: 81920
packing:
  seq_len: 4
  strategy: none
  overlong: truncate
batch:
  global_size: 8
