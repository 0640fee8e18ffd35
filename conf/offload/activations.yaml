# What the backward pass needs waits in host memory.
parameters: false
activations: true
