"""The epilogue language: an expression, parsed against a whitelist, with a C++, a numpy and a PyTorch meaning."""
