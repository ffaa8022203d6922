# Each optimizer has a key that is now read differently, without a change to its state.
Global: {update_freq: 1}
Optimizer:
  - AdamW:
      scope: blocks
      weight_decay: 0.125
      no_weight_decay_name: blocks.2, blocks.3
      lr: {name: OneCycleLR, max_learning_rate: 0.5, warmup_epoch: 1}
  - Momentum:
      multi_precision: true
      lr: {name: ReduceOnPlateau, learning_rate: 0.5}
