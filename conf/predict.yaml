defaults:
  - predict_schema
  - common
  - data: blobs
  - trainer: cpu
  - _self_
