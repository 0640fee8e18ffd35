parameters: false
activations: false
