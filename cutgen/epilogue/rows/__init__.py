"""The steps that see many columns of a row at once. epilogue/row_steps.hpp is their C++."""
