sources: data/long.parquet
tokenizer:
  type: byte
order:
  window_bytes: 65536
packing:
  seq_len: 4
  strategy: none
  overlong: truncate
batch:
  global_size: 8
