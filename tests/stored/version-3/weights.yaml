sources:
- path: data/text.parquet
  weight: 1
- path: data/chunks.bin
  eos_id: 7
  weight:
    0: 2
    14: 1
tokenizer:
  type: bpe
  path: bpe
  mergeable_vocab_size: 290
  eos_id: 290
order:
  window_bytes: 256
  epoch_steps: 10
packing:
  seq_len: 12
batch:
  global_size: 2
