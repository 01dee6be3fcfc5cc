"""The private names of the model libraries, one file a library, each with contract tests."""
