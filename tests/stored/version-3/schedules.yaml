sources:
- path: data/shards
  stream: true
  open_files: 2
  weight:
    0: 1
    4: 2
- path: data/chunks.bin
  eos_id: 7
  weight: 2
- path: megatron
  weight: 1
  max_passes: 0.1
tokenizer:
  type: bpe
  path: bpe
  mergeable_vocab_size: 290
  eos_id: 290
order:
  window_bytes: 256
  epoch_steps: 10
packing:
  seq_len:
    0: 12
    5: 20
    9: 8
batch:
  global_size:
    0: 2
    8: 3
