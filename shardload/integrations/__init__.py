"""Ways into models: modules, state dicts, DTensors, transformers and torch.distributed.checkpoint."""
