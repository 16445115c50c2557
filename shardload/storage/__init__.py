"""Files and safetensors headers: stored tensors, and their bytes."""
