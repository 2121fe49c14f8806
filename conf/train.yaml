defaults:
  - train_schema
  - common
  - data: blobs
  - logger: csv
  - callbacks: none
  - trainer: cpu
  - _self_
  - experiment: null
  - hparams_search: null
