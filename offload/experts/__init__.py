"""Mixtures of experts: caching them, predicting them, and running a layer of them."""
