# Weights and KV cache, against the transformers model. FasterTransformer itself is not run.
SYSTEM: fastertransformer
HF_CONFIG:
  model_type: bloom
  n_layer: 4
  n_head: 8
  hidden_size: 512
  vocab_size: 8192
MODEL_ARGS:
  --batch-size: 2
  --input-len: 48
  --output-len: 16
VARIANTS:
  bloom:
    MODEL_ARGS:
      --data-type: bf16
  bloom-own-head:
    HF_CONFIG: {tie_word_embeddings: false}
    MODEL_ARGS:
      --data-type: fp32
  gpt2:
    HF_CONFIG: {model_type: gpt2}
    MODEL_ARGS:
      --data-type: fp32
