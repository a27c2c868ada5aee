"""What ties the core to `nn.Module` and to autograd."""
