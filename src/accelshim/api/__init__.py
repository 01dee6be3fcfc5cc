"""The public calls: enabling, warming up, exporting, and the torch.compile backend."""
