parameters: true
activations: true
