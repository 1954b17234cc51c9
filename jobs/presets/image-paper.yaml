# The TNF paper's published settings for images (sections 4.1, 4.2 and A.1). It needs a GPU.
signal: {size: 178}
tokens: 512x32
decoder:
  kind: attention
  width: 256
  heads: 8
  mlp_width: 512
  mlp_layers: 5
  table_size: 10000
  # The paper prints 2e-5 as 2^-5, and the decoder's 8e-4 as 8^-4. For a short run, use 1e-2.
  token_rate: 2.0e-5
  # The paper gives no decay interval; the learning rates decay after each pass over the table.
  decay: 0.999
  learned_start: false
  float32: true
# The paper gives no batch size or training budget.
train: {rate: 8.0e-4, batch: 2, gpu_batch: 32, minutes: 600}
store: {piece_size: 16}
