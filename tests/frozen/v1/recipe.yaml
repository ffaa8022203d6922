Global:
  epochs: 12

AMP:
  use_amp: true
  level: O1
  scale_loss: 1024.0
  use_dynamic_loss_scaling: true

Optimizer:
  - AdamW:
      scope: backbone
      weight_decay: 1e-2
      one_dim_param_no_weight_decay: true
      lr: {name: Cosine, learning_rate: 1e-2, warmup_epoch: 1}
  - Momentum:
      scope: head
      momentum: 0.9
      clip_norm: 5
      regularizer: {name: L2, coeff: 1e-4}
      lr: {name: Piecewise, decay_epochs: [6, 10], values: [0.1, 0.01, 0.001]}
  - SGD:
      scope: CenterLoss  # a module's class
      lr: {learning_rate: 20}
