"""The parts of gpu_check.py, and what runs them and reports on them."""
