# Parameters, gradients and optimizer state live in host memory.
parameters: true
activations: false
