sources:
- path: data/labelled.jsonl
  prompt: query
  completion: text
tokenizer:
  type: byte
order:
  window_bytes: 256
  splits: 2
objective: generation
packing:
  seq_len: 12
batch:
  global_size: 2
