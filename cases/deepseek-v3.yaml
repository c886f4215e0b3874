# DeepSeek-V3 at full depth, on 2,048 GPUs.
SCHEMA: 1
MODEL_ARGS:
  --num-layers: 61
  --moe-layer-freq: "[0]*3+[1]*58"
  --hidden-size: 7168
  --ffn-hidden-size: 18432
  --num-attention-heads: 128
  --vocab-size: 129280
  --num-experts: 256
  --moe-router-topk: 8
  --moe-ffn-hidden-size: 2048
  --moe-shared-expert-intermediate-size: 2048
  --moe-router-score-function: sigmoid
  --moe-router-enable-expert-bias: true
  --moe-router-num-groups: 8
  --moe-router-group-topk: 4
  --moe-aux-loss-coeff: 0.0001
  --q-lora-rank: 1536
  --mtp-num-layers: 1
  --multi-latent-attention: true
  --kv-lora-rank: 512
  --qk-head-dim: 128
  --qk-pos-emb-head-dim: 64
  --v-head-dim: 128
  --qk-layernorm: true
  --moe-router-load-balancing-type: seq_aux_loss
  --moe-router-pre-softmax: true
  --moe-router-dtype: fp32
  --moe-permute-fusion: true
  --position-embedding-type: rope
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --untie-embeddings-and-output-weights: true
  --tokenizer-type: NullTokenizer
  --bf16: true
  --micro-batch-size: 1
  --seq-length: 4096
  --max-position-embeddings: 4096
  --use-distributed-optimizer: true
  --sequence-parallel: true
  --no-create-attention-mask-in-dataloader: true
  --moe-grouped-gemm: true
  --moe-token-dispatcher-type: alltoall
VARIANTS:
  tp4-sp-ep128-etp1-pp2-dp256:
    WORLD_SIZE: 2048
    MODEL_ARGS:
      --tensor-model-parallel-size: 4
      --expert-model-parallel-size: 128
      --expert-tensor-parallel-size: 1
      --pipeline-model-parallel-size: 2
      --decoder-last-pipeline-num-layers: 29
      --global-batch-size: 512
      --cross-entropy-loss-fusion: true
