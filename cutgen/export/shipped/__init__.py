"""Every exported PyTorch package carries these modules. They import only torch and one another."""
