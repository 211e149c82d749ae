sources:
- path: data/text.parquet
  weight:
    0: 1
    9: 3
- path: data/chunks.bin
  eos_id: 7
  weight: 2
tokenizer:
  type: bpe
  path: bpe
  mergeable_vocab_size: 290
  eos_id: 290
order:
  window_bytes: 256
  epoch_steps: 10
batch:
  global_size:
    0: 2
    8: 3
packing:
  seq_len: 12
