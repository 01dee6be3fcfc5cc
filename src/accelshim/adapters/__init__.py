"""All that accelshim does to diffusers and transformers objects."""
