defaults:
  - predict_schema
  - common
  - data: blobs
  - _self_
