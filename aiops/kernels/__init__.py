"""All code that numba compiles, and the update rules. Importing a module here loads numba."""
