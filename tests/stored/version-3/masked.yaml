sources: data/text.parquet
tokenizer:
  type: bpe
  path: bpe
  mergeable_vocab_size: 290
  eos_id: 290
order:
  window_bytes: 256
  splits: 2
objective:
  type: masked
  mask_id: 0
  rate: 0.3
packing:
  seq_len: 12
batch:
  global_size: 2
