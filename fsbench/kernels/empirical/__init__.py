"""The exact NTK of a finite network. `kernel.py` defines the public functions."""
