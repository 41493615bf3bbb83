"""The torch.optim protocol, with one thin class in each file."""
