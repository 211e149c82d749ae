sources: data/mds
tokenizer:
  type: bpe
  path: bpe
  mergeable_vocab_size: 290
  eos_id: 290
order:
  window_bytes: 256
  splits: 2
packing:
  seq_len: 12
batch:
  global_size: 2
