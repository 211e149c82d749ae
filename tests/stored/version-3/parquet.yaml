sources: parquet
packing:
  seq_len: 12
  strategy: none
  overlong: truncate
batch:
  global_size: 2
