MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 512
  --num-attention-heads: 8
  --seq-length: 1024
  --max-position-embeddings: 1024
  --vocab-size: 8000
  --micro-batch-size: 2
  --global-batch-size: 8
  --bf16: true
TEST_TYPE: regular
