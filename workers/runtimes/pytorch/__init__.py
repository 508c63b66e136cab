"""Runs PyTorch programs from torch.export or TorchScript."""
