"""The offloaded tensor and its operators."""
