# Version 0.1 gave blocks 10 and 11 to the first optimizer, and did not see the request for mixed precision.
Global: {use_amp: true, scale_loss: 512, use_dynamic_loss_scaling: true}
Optimizer:
  - Adam:
      scope: blocks\.[01]
      clip_norm: 100
      lr: 0.5
  - Adam:
      lr: 0.25
