"""Brings a module that is already built under a budget."""
