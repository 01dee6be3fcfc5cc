"""One call that makes a diffusers pipeline or a transformers model run right and fast on your device."""
