"""The parts of torch.distributed.elastic that scripts use directly. They are all in `utils`."""
