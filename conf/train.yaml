defaults:
  - train_schema
  - common
  - data: blobs
  - _self_
  - experiment: null
