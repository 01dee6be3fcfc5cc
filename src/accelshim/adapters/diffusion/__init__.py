"""What is particular to diffusers' models and pipelines."""
