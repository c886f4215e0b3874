SYSTEM: deepspeed
WORLD_SIZE: 2
HF_CONFIG:
  model_type: llama
  num_hidden_layers: 1
  hidden_size: 256
  intermediate_size: 704
  num_attention_heads: 8
  vocab_size: 1024
DS_CONFIG:
  bf16: {enabled: true}
  train_micro_batch_size_per_gpu: 2
  tensor_parallel: {autotp_size: 2}
MODEL_ARGS:
  --seq-length: 128
