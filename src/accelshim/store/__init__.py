"""What is kept on disk: the compile cache, exported packages, and the fingerprints that key them."""
