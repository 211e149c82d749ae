sources:
- path: data/grown
  manifest: data/grown.manifest
tokenizer:
  type: bpe
  path: bpe
  mergeable_vocab_size: 290
  eos_id: 290
packing:
  seq_len: 12
batch:
  global_size: 2
