sources:
- path: data/labelled.jsonl
  text: text
  text_pair: query
tokenizer:
  type: byte
order:
  window_bytes: 256
  splits: 2
objective:
  type: classification
  classes:
  - even
  - odd
packing:
  seq_len: 12
batch:
  global_size: 2
