sources:
- data:
  - text: "0 The ninth caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "1 he ninth caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "2 e ninth caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "3  ninth caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "4 ninth caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "5 inth caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "6 nth caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "7 th caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "8 h caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "9  caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "10 caf\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "11 af\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "12 f\xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "13 \xE9, 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "14 , 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "15  42 na\xEFve oaks\tand  a \U0001F642."
  - text: "16 42 na\xEFve oaks\tand  a \U0001F642."
  - text: "17 2 na\xEFve oaks\tand  a \U0001F642."
  - text: "18  na\xEFve oaks\tand  a \U0001F642."
  - text: "19 na\xEFve oaks\tand  a \U0001F642."
  - text: "20 a\xEFve oaks\tand  a \U0001F642."
  - text: "21 \xEFve oaks\tand  a \U0001F642."
  - text: "22 ve oaks\tand  a \U0001F642."
  - text: "23 e oaks\tand  a \U0001F642."
  name: rows
  holdout: 2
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
